defaults:
  - default

devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,2}}
strategy: ddp
