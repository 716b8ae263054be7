# Arguments of lightning.Trainer. Add any other with +trainer.<name>=<value>.
accelerator: auto  # CUDA if a GPU is available, otherwise the CPU
# The number of GPUs, or of CPU processes that share the cores: 1, or torchrun's process count.
devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,1}}
num_nodes: 1
strategy: auto     # ddp if there are several devices
precision: 32-true
max_epochs: 1000
min_epochs: null
max_steps: -1
max_time: null     # DD:HH:MM:SS
check_val_every_n_epoch: 1
limit_train_batches: null
limit_val_batches: null
accumulate_grad_batches: 1  # first-order optimizers only
gradient_clip_val: null     # first-order optimizers only
log_every_n_steps: 1
num_sanity_val_steps: 0
deterministic: null
enable_progress_bar: true
enable_model_summary: false
enable_checkpointing: true
