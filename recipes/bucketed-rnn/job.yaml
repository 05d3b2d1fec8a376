command: python bucketed_rnn.py
ranks: 2         # for one machine. In a copy, remove it to fill every slot of your hosts
slots: auto      # a host listed without a count gets one rank for each GPU
pin_gpus: true   # each rank sees only its own GPU
env:
  TF_CPP_MIN_LOG_LEVEL: 2          # hide TensorFlow's start-up notes
  TF_FORCE_GPU_ALLOW_GROWTH: true  # lets ranks share a GPU where there are too few
  TF_CUDNN_RESET_RND_GEN_STATE: 1  # avoids "Failed to call ThenRnnForward" as shapes change
timeouts:
  collective: 2m
