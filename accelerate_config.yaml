# Works unchanged on a CPU and on one GPU; add --num_processes N for N GPUs.
# MULTI_GPU is deliberate: under 'NO', the launcher ignores --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 1
num_machines: 1
machine_rank: 0
gpu_ids: all
mixed_precision: 'no'  # leaves the choice to train.precision
rdzv_backend: static
same_network: true
use_cpu: false
