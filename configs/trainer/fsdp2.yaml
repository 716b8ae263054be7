# Shards the weights, gradients and history. The model's configure_model must call fully_shard.
defaults:
  - default

devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,2}}
strategy: fsdp2
