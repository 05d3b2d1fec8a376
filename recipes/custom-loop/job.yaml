command: python custom_loop.py
ranks: 2         # for one machine. In a copy, remove it to fill every slot of your hosts
slots: auto      # a host listed without a count gets one rank for each GPU
pin_gpus: true   # each rank sees only its own GPU
env:
  TF_CPP_MIN_LOG_LEVEL: 2          # hide TensorFlow's start-up notes
  TF_FORCE_GPU_ALLOW_GROWTH: true  # lets ranks share a GPU where there are too few
sync:
  non_finite: stop   # name the first rank whose loss is NaN or infinite
timeouts:
  collective: 2m
  phases:
    validate: 10m    # replaces the other timeouts while a rank validates
