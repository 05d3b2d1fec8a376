command:
- python
- mpi_faults.py
- sleep
workdir: /home/user/project
hosts:
- name: localhost
  slots: 3
ranks: 3
launcher: mpirun
python: /home/user/venv/bin/python
pin_gpus: false
nudge: false
horovod:
  controller: mpi
ssh:
  accept_new_host_keys: false
  connect_timeout: 5.0
network:
  interface: auto
sync:
  uneven_batches: error
  non_finite: ignore
timeouts:
  start: auto
  step: auto
  collective: 2s
  exit: auto
  host: auto
  grace: 30s
checkpoint:
  keep: 3
restart:
  max: 0
  backoff: 5.0
  spares: []
