# What each key does. docs/config.md and the JSON Schema are generated from this file and from schema/, which has the
# types and defaults. After a change, run `python docs/write_config.py`. Links are relative to docs/.

output: "The [run folder](run-folder.md), as a path or URL"
seed: Seeds initialization, shuffling, held-out splits and dropout

model.name: The Hub id or folder of a model, or of [an adapter](lora.md#continuing-an-adapter)
model.revision: A branch, tag or commit of `model.name`. The run [stays on its commit](models.md#revisions)
model.trust_remote_code: Runs the [Python files](models.md#models-with-their-own-code) that come with the model
model.init: "`random` needs only the model's `config.json`"
model.overrides: Overrides model config fields, such as `num_hidden_layers`
model.tokenizer: "A Hub id, a folder, or `bytes` (UTF-8, BOS and EOS: 258 ids). Defaults to the model's"
model.add_tokens: "[New tokens](models.md#new-tokens), whose embeddings train even under LoRA"
model.bos_token: Replaces the tokenizer's BOS, where it or the template writes one. It must be in the vocabulary or in `add_tokens`
model.eos_token: Likewise for EOS. Generation stops at the old and the new one
model.pad_token: Likewise for the padding token
model.chat_template: A Jinja file, or `chatml`. Defaults to the tokenizer's
model.processor: Options for the image or audio [processor](images.md#the-processor)
model.freeze: "[Patterns](lora.md#freezing) of parameters to freeze"
model.keep_trainable: Patterns of parameters to train despite `freeze` or `lora`
model.lora: Enables [LoRA](lora.md#lora). `{}` uses the defaults
model.lora.rank: Adapter rank
model.lora.alpha: Adapter outputs are scaled by `alpha / rank`
model.lora.dropout: Dropout on adapter inputs
model.lora.targets: Suffixes or globs of layer names, such as `q_proj`
model.lora.dora: Adds the trained magnitudes of [DoRA](lora.md#dora)
model.quantize: "`nf4` holds the frozen base in [4 bits](quantization.md). Needs `model.lora`"

data.train: The training [sources](data.md#sources)
data.stages: Consecutive [stages](mixing.md#stages), instead of `data.train`
data.stages[].train: The stage's sources
data.stages[].length: The stage's length. Optional for the last
data.eval: Validation sets, or a fraction of the training data
data.test: Like `data.eval`, but evaluated only at the end
data.columns: Maps a [dataset format's](data.md#dataset-formats) column names to yours
data.text_unit: What counts as a document in `.txt` files
data.encoding: Text encoding, such as `cp1251`. Detected by default
data.train_on: Which chat turns the loss covers. See [`each_turn`](data.md#reasoning)
data.chat_template_kwargs: "Chat template variables, such as `{enable_thinking: false}`"
data.max_records: Reads only this many records per training source
data.bad_records: How to handle [bad records](data.md#bad-records)
data.token_dtype: The type of a headerless token file
data.end_token: The document separator in raw token files. Defaults to EOS
data.stream: "[Streams](mixing.md#streams) the training data"
data.stream_block: Records per shuffled block of a stream
data.seq_len: Maximum tokens per row. `auto` is 2048, capped at the model's context length
data.packing: How examples are [packed](data.md#packing). `whole` is best-fit packing
data.overlong: How to handle examples longer than `seq_len`, except with `concat` packing. `cut` truncates
data.shuffle: Reshuffles the rows every epoch

data.audio: "[Speech](speech.md) preprocessing"
data.audio.min_seconds: Shorter clips are dropped
data.audio.max_seconds: Longer clips are dropped
data.audio.sample_rate: Clips are resampled to this rate
data.audio.features: Kaldi's `fbank` or `mfcc`, or Whisper's `log_mel`
data.audio.bins: Mel bins
data.audio.coefficients: MFCC coefficients
data.audio.stack: Frames concatenated into one input
data.audio.stride: Frames between consecutive inputs
data.audio.speeds: Speed perturbation factors, drawn at random
data.audio.spec_augment: Enables SpecAugment. `{}` uses the defaults
data.audio.spec_augment.frequency_masks: Frequency masks per clip
data.audio.spec_augment.frequency_share: Largest fraction of bins per mask
data.audio.spec_augment.time_masks: Time masks per clip
data.audio.spec_augment.time_share: Largest fraction of frames per mask
data.audio.normalise_text: Error rates ignore case and punctuation

SOURCE.path: A file, folder, glob or URL
SOURCE.dataset: A Hugging Face dataset, instead of `path`
SOURCE.subset: The dataset's subset
SOURCE.split: The dataset's split. Defaults to `train`, `validation` or `test`, depending on the key that lists the source
SOURCE.name: The name in metrics. Defaults to the file's
SOURCE.weight: The sampling weight in a [mixture](mixing.md#mixtures)

objective.kind: Next-token prediction, [DPO](preferences.md), [KTO](kto.md), [GRPO](grpo.md), [classification](classification.md), a [reward model](reward-models.md), [distillation](distillation.md) or [BEST-RQ](speech.md#pretraining-without-transcripts)
objective.average: Whether tokens or documents are weighted equally
objective.normalize: Divides the loss by the `sum` of target weights or the `count` of targets
objective.loss: DPO's own, or [IPO, SimPO or ORPO](preferences.md#ipo-simpo-and-orpo)
objective.beta: The loss's β. Higher values stay closer to the reference. SimPO's default is 2
objective.rejected_beta: β for rejected answers. Defaults to `beta`
objective.positive_penalty: DPO-Positive's λ, which penalizes making the chosen answer less likely
objective.sft_weight: Weight of the chosen answer's language modeling loss
objective.margin: SimPO's target margin γ, by default 0.5, or a [reward model's](reward-models.md), by default 0
objective.desirable_weight: Weight of a desirable answer in [KTO](kto.md)
objective.undesirable_weight: Weight of an undesirable one
objective.problem_type: The kind of [classification](classification.md#labels). `auto` goes by the training labels
objective.labels: The names of a classifier's outputs, in order. By default they come from the training data
objective.rewards: GRPO's [scorers](grpo.md#rewards), written as in `eval.scores`. The reward is their weighted sum
objective.rewards[].scorer: A built-in scorer, `FILE.py:FUNCTION` or `MODULE:FUNCTION`
objective.rewards[].model: A reward model
objective.rewards[].weight: Its weight in the reward
objective.rewards[].name: Its name in records
objective.group_size: GRPO's samples for each prompt. `train.batch_size` counts prompts
objective.scale_by_std: Divides advantages by their group's standard deviation
objective.clip_low: The importance ratio is clipped at 1 minus this
objective.clip_high: And at 1 plus this. Defaults to `clip_low`
objective.ratio: An importance ratio for each `token`, or their geometric mean over a `sequence`, as in GSPO
objective.iterations: The steps that train on the same samples. It must divide `train.batch_size`
objective.steps_per_round: Samples for this many steps at once. Each step updates on its own prompts
objective.kl_weight: Weight of the KL divergence from the initial model
objective.drop_cut_off: Leaves cut-off answers out of the loss. Their rewards stay in the baseline
objective.drop_no_signal: Leaves groups of equal rewards out of the token count and the KL term
objective.sampler_correction: Weights each token by its probability in training over that in sampling. `auto` is true except in fp32
objective.correction_cap: The largest such weight
objective.teacher: The frozen model to [distill](distillation.md) from, as a Hub id (with an optional `@REVISION`) or a folder
objective.teacher_quantize: "`nf4` holds the teacher's blocks in 4 bits"
objective.divergence: "`forward` is KL(teacher ‖ student), `reverse` is KL(student ‖ teacher), and `jsd` is Jensen-Shannon"
objective.temperature: Divides both models' logits in the divergence
objective.lm_share: The share of the loss that is the plain next-token loss
objective.on_policy: Distills on the student's own answers, which are drawn as the `sampling` section says
objective.tools: "[Functions](grpo.md#tools) that the model may call, as `FILE.py:FUNCTION`"
objective.max_turns: The most turns of the model in one answer
objective.max_tool_tokens: The most tokens of tools' results in one answer

sampling.max_new_tokens: The longest answer that is sampled for training
sampling.temperature: Divides the logits, in sampling and in GRPO's loss
sampling.top_p: Samples from the likeliest tokens that have this much probability

train.length: The run's length. With several, as in `[3 epochs, 1000]`, the first to pass ends the run. `auto` is one epoch, or all stages
train.batch_size: The global batch size, in rows
train.batch_ramp: Enables [batch size ramp-up](optimizers.md#batch-size-ramp-up)
train.batch_ramp.start: The initial batch size
train.batch_ramp.length: The ramp's length
train.drop_last: Leaves out the rows of each epoch's short last step. Streams, weighted mixtures and stages have no such step
train.precision: "`auto` is bf16 on GPUs (fp16 on older ones), and fp32 on a CPU or MPS. `tf32` is fp32 with CUDA's TF32 matrix products, which `fp32` disables"
train.full_precision_reductions: Makes cuBLAS keep the partial sums of bf16 and fp16 matrix products in fp32
train.weight_dtype: "`bf16` keeps [no fp32 master weights](optimizers.md#weights-in-bf16-alone), and rounds updates stochastically"
train.max_skipped_steps: The run fails after this many consecutive skipped steps, or if its last few were skipped. `null` is no limit
train.bitwise: "[The same bits](guarantees.md#the-same-bits) on any number of devices"
train.micro_batch_tokens: The size of a bitwise run's micro-batches, unless a document or pair is longer. `auto` is 2048
train.micro_batch_rows: Their most rows, with a processor or your own items. `auto` is 8
train.generation_batch_size: The samples that a bitwise run generates at once
train.cross_check_every: Steps between a bitwise run's comparisons of its ranks. Not part of the recipe

optimizer.kind: The [optimizer](optimizers.md#optimizers)
optimizer.lr: Peak learning rate. `auto` is 2e-5, or 3e-4 from scratch, or 2e-4 with LoRA. DPO, KTO and GRPO divide these by 20, and ORPO by 2.5. Adafactor has [other defaults](optimizers.md#optimizers)
optimizer.lr_at_targets: Scales each step's learning rate by `sqrt(target_tokens / this value)`
optimizer.betas: Adam's betas
optimizer.eps: Adam's epsilon
optimizer.momentum: "`auto` is 0 for SGD and 0.95 for Muon"
optimizer.weight_decay: Applies to weights with at least two dimensions. `adam` and `sgd` use L2 regularization
optimizer.groups: "[Parameter groups](optimizers.md#parameter-groups)"
optimizer.groups[].match: "[Patterns](lora.md#freezing) of parameters. The first matching group wins"
optimizer.groups[].lr: The group's peak learning rate
optimizer.groups[].weight_decay: The group's weight decay, including vectors
optimizer.clip: The maximum gradient norm. `null` disables clipping
optimizer.skip_spikes: The threshold for skipping [gradient spikes](optimizers.md#gradient-spikes)

schedule.kind: The decay curve. At progress p, `cosine` is `(1 + cos πp) / 2`, `linear` is `1 - p` and `sqrt` is `1 - √p`
schedule.warmup: Linear warmup. Step s, counted from 1, uses `lr * s / warmup`
schedule.decay: Length of the final decay. Defaults to everything after warmup
schedule.decay_end: When the decay ends, counted from the run's start. Later steps stay at the floor
schedule.restart_every: Restarts the decay at this interval
schedule.floor: The final learning rate, as a fraction of the peak

layout.device: "`auto` is PyTorch's accelerator, if there is one. `xpu` and `npu` are [untested](installing.md#other-accelerators)"
layout.replicate: The DDP degree
layout.shard: The FSDP degree. `auto` uses the remaining processes
layout.tensor: The tensor parallel degree
layout.context: The context parallel degree
layout.pipeline: The pipeline parallel degree
layout.expert: The expert parallel degree. It must divide `shard * context`, and adds no processes
layout.tensor_plan: Replaces the model's [tensor-parallel plan](layouts.md#tensor-parallelism)
layout.sequence_parallel: Adds sequence parallelism to `tensor`. `auto` is on for models that support packing
layout.tensor_overlap: Asynchronous tensor parallelism. Needs NVLink, and enables `compile`
layout.context_exchange: The [context parallel method](layouts.md#context-parallelism). `heads` is Ulysses
layout.pipeline_schedule: "`auto` is `1f1b`, or `interleaved` with several chunks"
layout.pipeline_chunks: Stages per rank. `auto` is 2 for `interleaved`, otherwise 1
layout.blocks: "The [blocks of your own module](python.md#sharding-your-module), as globs over module names, or class names"
layout.micro_batch_tokens: Tokens per micro-batch. It must fit the longest row
layout.micro_batch_rows: Rows per micro-batch for custom modules and models with a processor. `auto` is no limit, or 8 for audio
layout.loader_workers: Workers per rank for custom datasets, images and audio. 0 is one thread, or for a language model on speech, a thread per core, up to 8
layout.prefetch_steps: Steps that the loader's thread, or each worker, prepares ahead
layout.gc_every_steps: The garbage collection interval, the same on all ranks. `null` leaves it to Python
layout.recompute: "[Activation checkpointing](layouts.md#memory)"
layout.recompute_every: "`selective` checkpoints every n-th block"
layout.recompute_blocks: "`selective` instead checkpoints each pipeline stage's first n blocks. With `recompute: auto`, the fewest that fit are used"
layout.reshard: Whether FSDP frees the gathered weights after each use. With `false`, weights and gradients are sent only once per step
layout.reduce_dtype: The type for gradient reduction. `bf16` needs bf16 training
layout.offload: Offloads weights, gradients and the optimizer to the CPU
layout.swap_activations: Offloads activations to the CPU
layout.compile: Compiles the blocks and loss. `auto` is on for long CUDA runs
layout.compiled_autograd: "Enables compiled autograd. Needs `reshard: false`, and stops communication from overlapping the backward pass"
layout.kernels: Kernel selection
layout.kernels.attention: Candidate [attention kernels](performance.md#attention-kernels). The fastest is used
layout.kernels.layers: Norm, RoPE and MLP kernels. `lean` is fused eager RMSNorm and RoPE, the default without `compile`
layout.kernels.merge_products: Fuses the QKV projections, and the gate and up projections. Needs `compile`
layout.kernels.cuda_graphs: Replays blocks as CUDA graphs. Needs `compile`, one GPU, half precision, fixed shapes and no activation checkpointing
layout.kernels.deterministic: Makes GPU runs bit-identical on the same hardware, software and layout, but slower

checkpoint.every: The checkpoint interval
checkpoint.at_least_every: Maximum wall time between checkpoints. `auto` is 30 minutes, unless `every` is wall time or `null`
checkpoint.after: Also saves at the end of each stage, file or epoch. `file` needs streamed or unshuffled data
checkpoint.keep: How many to keep, besides best and permanent ones. `null` keeps all
checkpoint.keep_every: The interval for permanent checkpoints
checkpoint.weights_every: The interval for permanent weights-only snapshots
checkpoint.background: Saves [asynchronously](checkpoints.md#background-saving)

eval.every: The evaluation interval. The last step is always evaluated
eval.at_start: Also evaluates before the first step
eval.max_rows: Limits each validation set to a fixed random sample
eval.train_rows: Also evaluates this many fixed training rows, to show overfitting
eval.micro_batch_tokens: Replaces `layout.micro_batch_tokens` in evaluation. A micro-batch there has at most 64 rows
eval.micro_batch_rows: Replaces `layout.micro_batch_rows` in evaluation, where that applies
eval.prompts: Prompts to generate from at each evaluation. Each token costs a full forward pass
eval.sample_tokens: Maximum new tokens per prompt, and the minimum limit for a [transcript](speech.md#error-rates)
eval.temperature: The sampling temperature. 0 is greedy
eval.scores: "[Scorers](scores.md#scorers) of the model's greedy answers to `data.eval` and `data.test`"
eval.scores[].scorer: A built-in name, `FILE.py:FUNCTION` or `MODULE:FUNCTION`
eval.scores[].model: A reward model, in place of `scorer`
eval.scores[].weight: Its weight in `weighted_score`
eval.scores[].name: Renames its field
eval.max_new_tokens: The limit for a scored answer
eval.tasks: "[Tasks of lm-eval](scores.md#lm-eval)"
eval.tasks[].task: A name or a YAML file
eval.tasks[].num_fewshot: Replaces the task's own
eval.best: Named rules for [best checkpoints and early stopping](checkpoints.md#the-best-checkpoint)
eval.best.NAME.metric: An evaluation metric, or `train_loss`, the mean since the previous evaluation. Custom metrics need a `mode`
eval.best.NAME.mode: "The better direction. `auto` is `min` for losses and errors, otherwise `max`"
eval.best.NAME.sets: The sets to average. Defaults to all
eval.best.NAME.threshold: The minimum improvement that counts
eval.best.NAME.patience: Evaluations without improvement before stopping
eval.export_best: Exports this rule's best checkpoint instead of the last

log.every: The interval for console lines and trackers
log.to: The experiment [trackers](logging.md#trackers)
log.project: The Weights & Biases project or MLflow experiment
log.name: The run's name in trackers. Defaults to its folder's
log.note: Your description of the run, for the log and the trackers
log.model_summary: Prints the model's modules with their parameter counts
log.histograms_every: The interval for TensorBoard's and W&B's histograms of weights and unclipped gradients
log.profile_steps: Steps to [profile](logging.md#profiles-and-memory-snapshots)
log.memory_steps: Steps after which to write a memory snapshot
log.peak_tflops: Overrides the device's peak rate for MFU

resume.run: Another run to [start from](checkpoints.md#starting-from-another-step-or-run)
resume.step: The step to start from
resume.without: Resets the optimizer state or the data position

timeout.start_s: The limit for startup, the first two steps of a start or stage, saves, evaluation batches and export. `auto` is 7200
timeout.step_s: The limit for other steps. `auto` is the larger of 600 and ten times the slowest step. Single processes default to no limits
timeout.scorer_s: The limit for one call of a scoring function. `auto` is 200 in a step and 2400 in an evaluation, or a third of the limit that is set above
timeout.tool_s: The limit for one call of a tool, after which the model gets an error as the result

hooks.checkpoint: A [program](live-control.md#hook-programs) to run after each checkpoint
hooks.epoch: A program to run after each epoch, which then gets a checkpoint
hooks.end: A program to run after the export
hooks.timeout_s: The time limit for each program
plugins: Modules or `.py` files that [register parts](python.md#registering-parts)
callbacks: Maps registered callbacks' names to their keyword arguments
