command: python sgd.py
ranks: 2           # for one machine. In a copy, remove it to fill every slot of your hosts
env:
  OMP_NUM_THREADS: 1  # the ranks already use the cores
timeouts:
  collective: 1m   # the longest that a rank may wait for its peers
