# The keys of other trainers. A key that has a name in TRL or transformers is listed under that name.

# Their own names for such keys: those of Axolotl, of LLaMA-Factory, and of earlier versions of TRL.
aliases:
  adam_eps: adam_epsilon
  add_special_tokens: add_tokens
  additional_target: lora_modules_to_save
  base_model: model_name_or_path
  bfloat16: bf16
  cutoff_len: max_length
  dataset_config_name: dataset_config
  dataset_streaming: streaming
  dpo_label_smoothing: label_smoothing
  dpo_loss_type: loss_type
  early_stopping_steps: early_stopping_patience
  eval_batch_size: per_device_eval_batch_size
  evaluation_strategy: eval_strategy
  expert_model_parallel_size: expert_parallel_size
  float16: fp16
  kto_chosen_weight: desirable_weight
  kto_desirable_weight: desirable_weight
  kto_rejected_weight: undesirable_weight
  kto_undesirable_weight: undesirable_weight
  lora_model_dir: adapter_name_or_path
  lora_rank: lora_r
  lora_target: lora_target_modules
  lr_scheduler: lr_scheduler_type
  max_seq_length: max_length
  micro_batch_size: per_device_train_batch_size
  model_init_kwargs.revision: model_revision
  model_init_kwargs.trust_remote_code: trust_remote_code
  moe_aux_loss_coef: router_aux_loss_coef
  num_epochs: num_train_epochs
  optimizer: optim
  orpo_alpha: beta
  peft_use_dora: use_dora
  pipeline_model_parallel_size: pipeline_parallel_size
  pref_beta: beta
  pref_loss: loss_type
  reinit_weights: train_from_scratch
  revision_of_model: model_revision
  rl_beta: beta
  sample_packing: packing
  sequence_len: max_length
  sequence_parallel_degree: context_parallel_size
  special_tokens.bos_token: bos_token
  special_tokens.eos_token: eos_token
  tensor_model_parallel_size: tensor_parallel_size
  test_split_size: val_size
  tokenizer_config: tokenizer_name_or_path
  tokens: add_tokens
  train_on_inputs: train_on_prompt
  val_set_size: val_size
  wandb_name: run_name
  wandb_project: project

# Keys whose value means the same here.
renamed:
  adam_epsilon: optimizer.eps
  bos_token: model.bos_token
  chat_template_kwargs: data.chat_template_kwargs
  context_parallel_size: layout.context
  dataloader_drop_last: train.drop_last
  dataloader_prefetch_factor: layout.prefetch_steps
  eos_token: model.eos_token
  expert_parallel_size: layout.expert
  full_determinism: layout.kernels.deterministic
  learning_rate: optimizer.lr
  max_length: data.seq_len
  max_samples: data.max_records
  model_config: model.overrides
  model_name_or_path: model.name
  model_revision: model.revision
  output_dir: output
  pad_token: model.pad_token
  pipeline_parallel_size: layout.pipeline
  project: log.project
  router_aux_loss_coef: model.overrides.router_aux_loss_coef
  run_name: log.name
  save_total_limit: checkpoint.keep
  seed: seed
  streaming: data.stream
  tensor_parallel_size: layout.tensor
  tokenizer_name_or_path: model.tokenizer
  trust_remote_code: model.trust_remote_code
  weight_decay: optimizer.weight_decay

# Where to look for the keys that are converted in code, or that samestep sets by itself. These serve as hints.
related:
  data.eval: [eval_dataset, test_datasets, val_size, dataset_test_split]
  data.packing: [packing, packing_strategy, neat_packing]
  data.shuffle: [train_sampling_strategy, disable_shuffling]
  data.columns: [dataset_text_field]
  data.train: [dataset, datasets, dataset_name, dataset_config, dataset_train_split, pretraining_dataset, train_dataset]
  data.train_on: [assistant_only_loss, completion_only_loss, train_on_prompt, mask_history]
  checkpoint.every: [save_steps, save_strategy, saves_per_epoch]
  checkpoint.weights_every: [save_only_model]
  eval.at_start: [eval_on_start]
  eval.best: [metric_for_best_model, greater_is_better, early_stopping_patience]
  eval.every: [eval_steps, eval_strategy, evals_per_epoch]
  eval.micro_batch_tokens: [per_device_eval_batch_size]
  eval.export_best: [load_best_model_at_end]
  layout.compile: [torch_compile]
  layout.device: [use_cpu]
  layout.kernels.attention: [attn_implementation, flash_attention, flash_attn]
  layout.kernels.layers: [use_liger_kernel, enable_liger_kernel]
  layout.loader_workers: [dataloader_num_workers]
  layout.recompute: [gradient_checkpointing, activation_checkpointing, disable_gradient_checkpointing]
  layout.replicate: [dp_replicate_size]
  layout.shard: [fsdp, fsdp_config, deepspeed, dp_shard_size]
  layout.swap_activations: [activation_offloading]
  log.every: [logging_steps, logging_strategy]
  log.to: [report_to, use_wandb, use_tensorboard, use_mlflow]
  model.add_tokens: [add_tokens]
  model.chat_template: [template, chat_template_path, chat_template_jinja]
  model.eos_token: [special_tokens]
  model.freeze: [unfrozen_parameters, freeze_vision_tower, freeze_trainable_layers]
  model.init: [train_from_scratch]
  model.keep_trainable: [lora_modules_to_save, modules_to_save]
  model.lora: [use_peft, adapter, finetuning_type, peft_config]
  model.lora.alpha: [lora_alpha]
  model.lora.dora: [use_dora]
  model.lora.dropout: [lora_dropout]
  model.lora.rank: [lora_r, r]
  model.lora.targets: [lora_target_modules, target_modules, lora_target_linear]
  model.name: [adapter_name_or_path]
  model.quantize: [load_in_4bit, quantization_bit]
  objective.kind: [stage, rl, reward_model]
  objective.beta: [beta]
  objective.clip_high: [epsilon_high]
  objective.clip_low: [epsilon]
  objective.drop_cut_off: [mask_truncated_completions]
  objective.group_size: [num_generations]
  objective.iterations: [num_iterations]
  objective.loss: [loss_type]
  objective.margin: [simpo_gamma]
  objective.ratio: [importance_sampling_level]
  objective.rewards: [reward_funcs, reward_weights, reward_model_name_or_path]
  objective.scale_by_std: [scale_rewards]
  objective.sft_weight: [pref_ftx, cpo_alpha]
  objective.steps_per_round: [steps_per_generation]
  objective.teacher: [teacher_model_name_or_path]
  optimizer.betas: [adam_beta1, adam_beta2]
  optimizer.clip: [max_grad_norm]
  optimizer.groups: [loraplus_lr_ratio]
  optimizer.kind: [optim]
  resume.run: [resume_from_checkpoint]
  sampling.max_new_tokens: [max_completion_length]
  schedule.decay_end: [cosine_constant_lr_ratio]
  schedule.floor: [cosine_min_lr_ratio, lr_scheduler_kwargs]
  schedule.kind: [lr_scheduler_type]
  schedule.warmup: [warmup_steps, warmup_ratio]
  train.batch_size: [per_device_train_batch_size, gradient_accumulation_steps, global_batch_size]
  train.length: [max_steps, num_train_epochs, steps, epochs]
  train.precision: [bf16, fp16, fp8, tf32]
  train.weight_dtype: [pure_bf16]

# Keys that change nothing about what is learned, by the reason why samestep does without them. These are globs.
needless:
  samestep picks its own kernels: [
    attn_implementation, "flash_att*", "*_attention", flex_attn_compile_kwargs, fused_attn_kernel, flash_optimum,
    "liger_*", use_liger_kernel, enable_liger_kernel, cut_cross_entropy, "lora_*_kernel", use_kernels, use_v1_kernels,
    kernel_config, use_scattermoe, use_sonicmoe, experts_implementation, expert_parallel_backend, "torch_compile*",
    tiled_mlp, use_unsloth, use_unsloth_gc, fp8_backend, fp8_enable_fsdp_float8_all_gather, nf4_backend,
    "*_fusion", moe_grouped_gemm, moe_token_dispatcher_type, gemma4_hybrid_attn_impl, "autotune_*", lora_fan_in_fan_out,
    use_cache, model_init_kwargs.attn_implementation, model_init_kwargs.use_cache]
  samestep fits the step into memory by itself: [
    "gradient_checkpointing*", "activation_checkpointing*", disable_gradient_checkpointing, use_reentrant_gc,
    recompute_granularity, activation_offloading, auto_find_batch_size, per_device_eval_batch_size,
    eval_accumulation_steps, torch_empty_cache_steps, gpu_memory_limit, low_cpu_mem_usage, device_map,
    experimental_skip_move_to_device, precompute_ref_log_probs, precompute_ref_batch_size]
  samestep shards the model over the processes that it is started on: [
    fsdp, "fsdp_*", deepspeed, dist_config, "ddp*", local_rank, accelerate_config, accelerator_config,
    use_distributed_optimizer, "overlap_*", sequence_parallel, use_ray, "ray_*", num_machines, ds3_gather_for_generation]
  samestep computes no padding, and keeps documents apart: [
    pad_to_sequence_len, pad_to_multiple_of, padding_free, batch_flattening, group_by_length, eval_sample_packing,
    eval_packing, "sample_packing_*", max_packed_sequence_len, pretrain_multipack_attn, batching_strategy,
    resize_token_embeddings_to_32x, special_tokens.pad_token]
  samestep prepares and caches the data by itself: [
    dataset_prepared_path, dataset_num_proc, dataset_processes, preprocessing_num_workers, preprocessing_batch_size,
    overwrite_cache, tokenized_path, skip_prepare_dataset, remove_unused_columns, dataloader_num_workers,
    dataloader_pin_memory, dataloader_persistent_workers, streaming_multipack_buffer_size,
    buffer_size, dataset_dir, shuffle_dataset]
  samestep reads this from the model's files: [
    model_type, model_class, tokenizer_type, processor_type, tokenizer_use_fast, use_fast_tokenizer, tokenizer_legacy,
    eot_tokens, base_model_ignore_patterns, cls_model_config, lora_task_type, resize_vocab, num_labels]
  samestep keeps fp32 master weights, unless train.weight_dtype is bf16: [
    dtype, torch_dtype, model_init_kwargs.dtype, model_init_kwargs.torch_dtype, upcast_layernorm, bf16_full_eval,
    fp16_full_eval]
  samestep has one 4-bit format: [
    use_bnb_nested_quant, double_quantization, bnb_4bit_quant_storage, bnb_config_kwargs]
  the same command resumes a run, and never overwrites another: [
    auto_resume_from_checkpoints, overwrite_output_dir, enable_jit_checkpoint, restore_callback_states_from_checkpoint,
    save_safetensors, save_on_each_node, save_first_step]
  samestep stops a run that diverges: ["loss_watchdog_*", logging_nan_inf_filter]
  every step is recorded, and samestep report draws the curves: [
    plot_loss, logging_first_step, "log_level*", log_on_each_node, disable_tqdm, debug, logging_dir, compute_accuracy,
    include_num_input_tokens_seen, "include_*_per_second", skip_memory_metrics, log_completions, num_completions_to_print]
  samestep samples with the model that it trains: ["vllm*", use_vllm, sample_backend, infer_backend]
  the Hub's token comes from hf auth login: [hf_use_auth_token, hub_token, hf_hub_token]
  the command says what to do: [do_train, do_eval, strict]

# The value at which a key that samestep lacks has no effect. For all other keys that is null, false, 0 or empty.
neutral:
  average_tokens_across_devices: true
  bnb_4bit_quant_type: nf4
  f_divergence_type: reverse_kl
  ignore_pad_token_for_loss: true
  multi_objective_aggregation: sum_then_normalize
  quantization_type: nf4
  repetition_penalty: 1.0
  shuffle_merged_datasets: true
  top_entropy_quantile: 1.0
  truncation_mode: keep_start

# What to do in place of a key that samestep lacks.
advice:
  center_rewards_coefficient: the rewards are not centered
  gradient_accumulation_steps: &batch that is the global batch, so multiply by the accumulation steps and the devices
  per_device_train_batch_size: *batch
  "hub_*": upload the export with a program in hooks.end
  push_to_hub: upload the export with a program in hooks.end
  data_seed: seed decides the order of the data too
  label_smoothing_factor: a custom loss can smooth labels
  load_in_8bit: "the base stays unquantized; model.quantize: nf4 holds it in 4 bits"
  lora_target_parameters: routed experts get no adapters
  max_prompt_length: data.seq_len limits the prompt together with its answer
  quantize_moe_experts: routed experts are not quantized
  resume_from_checkpoint: another trainer's checkpoint cannot be resumed; give its weights as model.name
  save_only_model: checkpoints are always complete; checkpoint.weights_every adds snapshots of the weights
  "*_max_pixels": model.processor takes the options of the model's processor
  "wandb_*": set W&B's own environment variable, such as WANDB_ENTITY
