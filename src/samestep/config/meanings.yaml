# What each key does. docs/config.md and the JSON Schema are made from this and from schema/, which has the
# keys, types and defaults. After a change, run `python docs/write_config.py`. Links start at docs/.

output: "The [run folder](run-folder.md): a path or an [fsspec URL](clusters.md#object-storage)"
seed: Of random weights, the order of rows, held-out shares and dropout

model.name: "A hub id or a folder: any causal LM that transformers has the code for, or a model that takes [images](images.md) or [audio](audio-models.md)"
model.init: For `random`, `config.json` is enough
model.overrides: Fields of the model's config, such as `num_hidden_layers`
model.tokenizer: "A hub id, a folder, or `bytes` (258 ids: UTF-8, then BOS and EOS). `null` is the model's. Token ids need none"
model.chat_template: A Jinja file, or `chatml`. `null` is the tokenizer's
model.processor: "Options of the processor of a model that takes [images](images.md#the-processor) or [audio](audio-models.md), such as `do_image_splitting: false` or `language: en`. The export keeps them"
model.freeze: "[Patterns](lora.md#freezing) over parameter names, or `embeddings`, `head`, `layers 0-11`, `vision`, `audio`. One that matches nothing is an error"
model.keep_trainable: Patterns that train whole despite `model.freeze` or `model.lora`
model.lora: Train [LoRA adapters](lora.md#lora). `{}` takes the defaults
model.lora.rank: Of each adapter
model.lora.alpha: An adapter's output is scaled by `alpha / rank`
model.lora.dropout: On an adapter's input. With it, results depend on the layout
model.lora.targets: Or ends of layer names, which may be globs

data.train: "A [source](data.md#where-it-comes-from), or a list of them: a [mixture](mixing.md)"
data.stages: "In place of `data.train`: [one after the other](mixing.md#stages)"
data.stages[].train: Like `data.train`
data.stages[].length: The last stage may leave it out, and takes the rest
data.eval: Like `data.train`, where each list entry is its own set; or a share of `data.train`, such as `0.02`
data.test: Like `data.eval`, but run once, at the end
data.columns: "Role to column, such as `{instruction: question, output: answer}`"
data.text_unit: What a document is in a `.txt`
data.encoding: Such as `cp1251`. `null` detects it
data.train_on: The turns of a [chat](data.md#chats) that are targets. `each_turn` makes [an example of each answer](data.md#reasoning)
data.chat_template_kwargs: "Variables for the [chat template](data.md#template-variables), such as `{enable_thinking: false}`"
data.max_records: Read at most this many records of each training source, from its start
data.bad_records: What becomes of a [bad record](data.md#bad-records)
data.token_dtype: Of a token file without a header
data.end_token: The id that ends a document in a raw token file. `null` is the tokenizer's EOS. A file that holds none is split before each BOS
data.stream: Read training data as a [stream](mixing.md#streams)
data.stream_block: Records that a stream shuffles together
data.seq_len: Tokens per row. `auto` is 2048, or the model's positions if it has fewer
data.packing: "[What a row is](data.md#packing)"
data.overlong: What becomes of an example longer than `data.seq_len`, with the packings `whole` and `none`
data.shuffle: A new order of the rows in each epoch

data.audio: How clips are chosen and changed, and how they [become a row](speech.md#from-a-clip-to-a-row)
data.audio.min_seconds: Shorter clips are dropped
data.audio.max_seconds: Longer clips are dropped
data.audio.sample_rate: Clips are resampled to it. A model with a processor has its own way, here and for the next five
data.audio.features: What a frame holds
data.audio.bins: Mel bins
data.audio.coefficients: For `mfcc`
data.audio.stack: Frames that are joined into one
data.audio.stride: Frames from one stack to the next
data.audio.speeds: Each use of a training clip draws one
data.audio.spec_augment: Hide bands and spans of a training clip. `{}` takes the defaults
data.audio.spec_augment.frequency_masks: Bands per clip
data.audio.spec_augment.frequency_share: Of the bins, the most that one hides
data.audio.spec_augment.time_masks: Spans per clip
data.audio.spec_augment.time_share: Of the clip, the most that one hides
data.audio.normalise_text: "`wer` and `cer` ignore letter case and punctuation"

SOURCE.path: A file, a folder, a glob or a URL
SOURCE.dataset: "In place of `path`: a Hugging Face dataset"
SOURCE.subset: Of that dataset
SOURCE.split: Of that dataset. `null` is `train`, `validation` or `test`, by where the source is listed
SOURCE.name: Its name in records. `null` is the file's
SOURCE.weight: Its share of the rows in a [mixture](mixing.md#mixtures)

objective.kind: "`lm` is next-token prediction, `dpo` learns from [preference pairs](preferences.md), and `bestrq` [pretrains on audio](speech.md#pretraining-without-transcripts). Others can be [registered](python.md#registering-parts)"
objective.average: With `document`, every document weighs the same
objective.normalize: Divide the weighted loss by the `sum` of the weights, or by the `count` of targets
objective.beta: "For `dpo`: a reward is `beta` times the gain in log-probability over the initial model"
objective.rejected_beta: The rejected side's own. `null` is `objective.beta`
objective.positive_penalty: DPO-positive's λ, on the chosen answer becoming less likely than it was
objective.sft_weight: Adds this much of the chosen answer's mean token loss

train.length: "`auto` is one epoch, or the sum of the stages"
train.batch_size: Rows per step, over the whole job. The last step of an epoch or a stage [may be short](mixing.md#mixtures)
train.batch_ramp: The batch [grows](optimizers.md#a-growing-batch) to `train.batch_size`
train.batch_ramp.start: The rows of the first step
train.batch_ramp.length: How long it grows
train.precision: "`fp32` has no TF32, `fp16` has loss scaling, and `fp8` has [its own page](performance.md). `auto` is bf16 on a CUDA device that has it, fp16 on an older one, and fp32 elsewhere"
train.max_skipped_steps: The run fails after this many skipped steps in a row, or if it ends on several. `null` is no limit

optimizer.kind: See [optimizers](optimizers.md#optimizers)
optimizer.lr: "`auto` is 2e-5 for pretrained weights, 3e-4 for random ones, 2e-4 for LoRA, and a twentieth of that under `dpo`. Adafactor [has its own](optimizers.md#optimizers)"
optimizer.lr_at_targets: "N: multiply each step's rate by `sqrt(target_tokens / N)`"
optimizer.betas: For AdamW and Adam
optimizer.eps: For AdamW and Adam
optimizer.momentum: "`auto` is 0 for SGD, and 0.95 for Muon"
optimizer.weight_decay: On weights of two or more dimensions. Adam and SGD add it to the gradient
optimizer.groups: "[Weights with settings of their own](optimizers.md#groups)"
optimizer.groups[].match: "[Patterns](lora.md#freezing). A weight belongs to the first group that matches it"
optimizer.groups[].lr: "`null` is `optimizer.lr`"
optimizer.groups[].weight_decay: On all that the group matches, vectors too. `null` is as for other weights
optimizer.clip: The largest gradient norm. `null` is no clipping
optimizer.skip_spikes: Skip a step whose gradient norm is over this many times the [recent median](optimizers.md#spikes)

schedule.kind: "`cosine` is `(1 + cos πp) / 2`, `linear` is `1 - p`, and `sqrt` is `1 - √p`"
schedule.warmup: Its step s, from 1, has `lr * s / warmup`
schedule.decay: Hold the rate, and decay over the run's last so much. `null` decays from the warm-up on
schedule.restart_every: The decay starts again at each multiple
schedule.floor: The share of `lr` that the decay ends at

layout.device: "`auto` is the first there is of `cuda`, `mps` and `cpu`"
layout.replicate: Copies of the model. Set it to the number of machines to shard within each. If it and `shard` are both `auto`, they are planned
layout.shard: Processes that share one copy. `auto` is those that the other axes leave
layout.tensor: Ranks that [split each layer](layouts.md#tensor). `auto` is [planned](planning.md#axes-set-to-auto), here and for the next three
layout.context: Ranks that [split each pass's tokens](layouts.md#context)
layout.pipeline: Ranks that [split the blocks](layouts.md#pipeline)
layout.expert: Ranks that [split the experts](layouts.md#experts). It divides `shard * context`, and adds no processes
layout.tensor_plan: Patterns over the blocks' linear layers, each with its [style](layouts.md#tensor). `null` is the model's
layout.sequence_parallel: Under `tensor`, also split the tokens between layers. `auto` is on, unless the model cannot be packed
layout.tensor_overlap: Overlap the tensor axis's collectives with its products. Needs CUDA, and turns on `compile`
layout.context_exchange: How the [context axis](layouts.md#context) shares keys and values
layout.pipeline_schedule: "`auto` is `1f1b`, or with several chunks `interleaved`"
layout.pipeline_chunks: Stages per rank. `auto` is 2 for `interleaved`, else 1
layout.micro_batch_tokens: "Tokens per forward pass: at least `data.seq_len`, or the longest row if that is `auto`"
layout.micro_batch_rows: Rows per forward pass, with [parts of your own](python.md#layouts). `auto` is a rank's whole share. With a model's processor, it is 8 rows and 2,048 tokens
layout.loader_workers: Processes on each rank that load [your dataset](python.md#data) or run a model's processor, for which 0 is one thread. On speech, the threads that decode, where 0 is the rank's share of the cores, up to 8
layout.recompute: What [runs again](layouts.md#memory) in the backward pass
layout.recompute_every: "`selective` recomputes every n-th block"
layout.recompute_blocks: "`selective` recomputes the first n blocks of each pipeline stage instead. With `recompute: auto`, the run takes the fewest with which it fits"
layout.reshard: "`false`: keep whole weights and gradients through a step, and send them once. `true`: send them at each pass"
layout.reduce_dtype: "`bf16`, in a bf16 run, is half the traffic, and [looser agreement](guarantees.md#the-same-step-on-any-layout)"
layout.offload: Keep weights, gradients and the optimizer in host memory, and update there
layout.swap_activations: Keep the blocks' activations in host memory until the backward pass
layout.compile: Compile the blocks and the loss. `auto` is on for CUDA, if the run is long enough to repay it
layout.compiled_autograd: "Compile the backward pass as a whole too. It needs `reshard: false`, and gradients then travel after the last pass, not beside it"
layout.kernels: Which code computes a pass
layout.kernels.attention: Of several, the fastest is used. See [performance](performance.md)
layout.kernels.layers: The code for norms, RoPE and gated MLPs. `auto` is `lean` unless blocks are compiled
layout.kernels.merge_products: Q, K and V as one product, and gate and up as another. Needs compiled blocks
layout.kernels.cuda_graphs: Replay each block as a CUDA graph. Needs compiled blocks, one GPU, half precision and no recomputation
layout.kernels.deterministic: Bitwise repeatable steps on a GPU, at some cost in speed

checkpoint.every: An interval. There is also one at every pause and at the end
checkpoint.at_least_every: The most wall time between two checkpoints. `auto` is 30 minutes, unless `checkpoint.every` is wall time or `null`
checkpoint.after: Also save at the end of each `stage`, source `file` or `epoch`
checkpoint.keep: The newest ones, or `null` for all. The best and the permanent ones stay besides
checkpoint.keep_every: An interval. These checkpoints are permanent
checkpoint.weights_every: An interval. Permanent snapshots of the weights alone, for export
checkpoint.background: Write while training goes on. It takes host memory for a copy of each rank's share. A host that is short of it saves in the foreground

eval.every: An interval. There is also one at the end
eval.at_start: Also evaluate before the first step
eval.max_rows: Evaluate a fixed random sample of each `data.eval` set
eval.train_rows: Also evaluate a fixed sample of the training data, and [report the gap](steering.md#evaluating)
eval.prompts: Texts that the model answers or continues at each evaluation
eval.sample_tokens: The most new tokens for a prompt. For a model with a processor, also the least room of a transcript
eval.temperature: For the prompts. 0 is greedy
eval.best: Named [rules for the best checkpoint](checkpoints.md#the-best-step) and for stopping early
eval.best.NAME.metric: Or `perplexity`, `accuracy`, `gap`, or [your own](steering.md#evaluating), which needs a `mode`
eval.best.NAME.mode: "`auto` is `max` for `accuracy`, `reward_accuracy`, `reward_margin` and `reward_chosen`"
eval.best.NAME.sets: The rule follows their plain mean. `[]` is all of `data.eval`
eval.best.NAME.threshold: A new best must be better than the old one by more than this
eval.best.NAME.patience: Evaluations in a row without a new best, before the run stops
eval.export_best: The rule whose best step goes to `model/`, in place of the last step

log.every: How often plain console lines and trackers hear. `metrics.jsonl` has every step
log.to: The [trackers](watching.md#trackers), or `[]`
log.project: The project in Weights & Biases, and the experiment in MLflow, unless their own variables name one
log.name: The run's name in both. `null` is the last part of `output`
log.histograms_every: An interval for histograms of weights and gradients, in TensorBoard
log.profile_steps: Steps to write a [profiler trace](watching.md#profiles) of
log.memory_steps: Steps after which to write a [memory snapshot](watching.md#memory)
log.peak_tflops: One device's peak rate, for MFU. `null` takes it from the GPU's name

resume.run: "[Start from](checkpoints.md#starting-from-another-step-or-run) another run"
resume.step: Start from that step, of this run or of `resume.run`
resume.without: Leave out the `optimizer`'s state, or the place in the `data`

timeout.start_s: The [longest wait](clusters.md#hangs-and-deaths) at start-up, and for a save, an evaluation's pass or the export. `auto` is 7200
timeout.step_s: The same for a step. `auto` is 600, or ten times the slowest step if that is more. On one process, `auto` is no limit for both

hooks.checkpoint: A [program to start](steering.md#hook-programs) after each checkpoint
hooks.epoch: The same after each epoch
hooks.end: The same after the export
hooks.timeout_s: A program is ended after this long. `null` is no limit
plugins: Modules or `.py` files to import, which [register parts](python.md#registering-parts)
callbacks: A registered callback's name to its keyword arguments
