command: python checkpoint_restart.py --steps 300
ranks: 2         # for one machine. In a copy, remove it to fill every slot of your hosts
slots: auto      # a host listed without a count gets one rank for each GPU
pin_gpus: true   # each rank sees only its own GPU
env:
  TF_CPP_MIN_LOG_LEVEL: 2          # hide TensorFlow's start-up notes
  TF_FORCE_GPU_ALLOW_GROWTH: true  # lets ranks share a GPU where there are too few
checkpoint:
  dir: saves     # on storage that every host mounts
  every: 5m      # nothing new there for twice this long counts as a stall
  keep: 3
restart:
  max: 3         # spares: ["n9:4"] would replace a host that is lost
timeouts:
  collective: 2m
  grace: 30s     # from SIGTERM until the ranks are killed
