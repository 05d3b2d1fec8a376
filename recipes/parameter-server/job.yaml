command: python parameter_server.py
ranks: 4         # a chief, two workers and a server. In a copy, remove it to fill every slot
slots: auto      # a host listed without a count gets one rank for each GPU
pin_gpus: true   # each rank sees only its own GPU
env:
  TF_CPP_MIN_LOG_LEVEL: 2          # hide TensorFlow's start-up notes
  TF_FORCE_GPU_ALLOW_GROWTH: true  # lets ranks share a GPU where there are too few
tensorflow:
  ps: 1          # rank 0 is the chief, the last rank the server, and the rest are workers
timeouts:
  step: 2m       # the longest that the chief may go without a finished step
