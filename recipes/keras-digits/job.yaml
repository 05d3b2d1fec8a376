command: python keras_digits.py
ranks: 2         # for one machine. In a copy, remove it to fill every slot of your hosts
slots: auto      # a host listed without a count gets one rank for each GPU
pin_gpus: true   # each rank sees only its own GPU
env:
  TF_CPP_MIN_LOG_LEVEL: 2          # hide TensorFlow's start-up notes
  TF_FORCE_GPU_ALLOW_GROWTH: true  # lets ranks share a GPU where there are too few
sync:
  barrier_every: 1       # the ranks meet after every step
  uneven_batches: error  # and must have the same number of them
timeouts:
  collective: 2m         # the longest that a rank may wait for its peers
