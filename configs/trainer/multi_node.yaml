# On each node: torchrun --nnodes=2 --rdzv-id=ID --rdzv-endpoint=HOST:PORT ... train.py trainer=multi_node
# The output directory must be on a file system that all nodes share.
defaults:
  - default

devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,${oc.env:SLURM_NTASKS_PER_NODE,1}}}
num_nodes: ${oc.decode:${oc.env:GROUP_WORLD_SIZE,${oc.env:SLURM_JOB_NUM_NODES,2}}}
strategy: ddp
