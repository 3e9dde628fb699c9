# Written by tests/interface.py from a release. Never edit it to make a test pass.
names:
  tunesmith: [Interrupted, Model, Run, TunesmithError, __version__, chat, doctor, evaluate, export,
    generate, import_config, inspect, load, plan, prepare, resume, teach, train]
  tunesmith.config: [FORMAT, LEVERS, DataOptions, Device, DeviceOptions, EvaluateOptions, ExportOptions,
    GenerateOptions, Levers, MeasureOptions, Options, Phase, Precision, PrepareOptions, ReplyOptions,
    ResumeOptions, RunSettings, Settings, TaskOptions, TeachOptions, TeachSettings, TrainOptions,
    WriteOptions, combine, read_config, read_yaml, suggest]
  tunesmith.errors: [TunesmithError, ConfigError, DataError, ModelError, RunError, FitError, TrainingError,
    TeacherError, ExportError, StorageError, Interrupted]
signatures:
  chat:
    positional: [target]
    keyword: ['**']
  doctor:
    positional: []
    keyword: []
  evaluate:
    positional: [target, data=None]
    keyword: [map_record=None, '**']
  export:
    positional: [target, output]
    keyword: ['**']
  generate:
    positional: [target, prompt]
    keyword: [tools=(), on_text=None, '**']
  import_config:
    positional: [files, output]
    keyword: [overwrite=False]
  inspect:
    positional: [model, data]
    keyword: [limit=3, html=None, map_record=None, '**']
  load:
    positional: [target]
    keyword: ['**']
  plan:
    positional: [model=None, data=None]
    keyword: [hardware=None, eval_data=None, config=None, map_record=None, '**']
  prepare:
    positional: [model, data, output]
    keyword: [overwrite=False, map_record=None, '**']
  resume:
    positional: [run]
    keyword: [data=None, map_record=None, '**']
  teach:
    positional: [model, docs]
    keyword: [output=None, config=None, overwrite=False, '**']
  train:
    positional: [model=None, data=None]
    keyword: [output=None, eval_data=None, config=None, overwrite=False, map_record=None, '**']
  Model.generate:
    positional: [self, prompt]
    keyword: [tools=(), on_text=None, '**']
  Model.chat:
    positional: [self]
    keyword: ['**']
  Model.evaluate:
    positional: [self, data=None]
    keyword: [map_record=None, '**']
  Model.export:
    positional: [self, output]
    keyword: ['**']
  Model.__init__:
    positional: [self, target]
    keyword: ['**']
types:
  tunesmith.api.results:Model: [chat, evaluate, export, generate]
  tunesmith.api.results:Run: [chat, evaluate, export, generate]
  tunesmith.config.training:Levers: [narrow_weights, offload_activations, offload_optimizer, pack_tokens,
    recompute_layers, recomputed, shard, stream_from, stream_layers]
  tunesmith.data.tally:Skipped: [file, reason, row]
  tunesmith.evaluation.generation:Reply: [stopped, text]
  tunesmith.importing.modelzoo:Dropped: [file, key, reason]
  tunesmith.importing.modelzoo:Imported: [config, dropped, missing, output]
  tunesmith.planning.estimate:Memory: [activations, gradients, logits, optimizer, other, total, weights]
  tunesmith.planning.plans:Plan: [budget_bytes, describe_levers, device_memory, devices, disk_bytes,
    fits, hardware, host_budget_bytes, host_memory, keep_pages, layers, levers, longest, measured,
    naive_memory, parameters, peak_memory_bytes, precision, require_fit, seconds, step_seconds, steps,
    suggestions, trainable_parameters]
  tunesmith.reports.doctor:Diagnosis: [findings, ok]
  tunesmith.reports.doctor:Finding: [detail, remedy, subject]
  tunesmith.reports.evaluating:Answered: [answer, question, reply, right]
  tunesmith.reports.evaluating:Evaluation: [answers, base, base_tasks, examples, lines, loss, next_line,
    perplexity, recall, tasks, tokens, with_answers]
  tunesmith.reports.inspection:InspectedSequence: [file, ids, pieces, row, trained]
  tunesmith.reports.inspection:Inspection: [cut, duplicates, examples, longest, read, skipped, tokens,
    trained_tokens, used]
  tunesmith.runs.folder:Summary: [eval_loss_after, eval_loss_before, eval_losses, leaks_after, leaks_before,
    memory_plan, next_line_after, next_line_before, path, peak_memory_bytes, planned_memory_bytes,
    recall_after, recall_before, scores_before, skipped_steps, state_bytes, steps, tasks, tokens,
    train_seconds]
options:
  DataOptions:
    max_length: [null]
    train_on_prompt: [false]
    keep_special_tokens: [false]
    prompt_column: [null]
    answer_column: [null]
    text_column: [null]
    system: [null]
    subset: [null]
    split: [null]
    chat_template: [null]
    template_date: [null]
    code: [null]
    fill_in_middle: [0.5]
    fix_text: [false]
    max_broken: [0.05]
  DeviceOptions:
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16]
    memory: [null]
  EvaluateOptions:
    max_length: [null]
    train_on_prompt: [false]
    keep_special_tokens: [false]
    prompt_column: [null]
    answer_column: [null]
    text_column: [null]
    system: [null]
    subset: [null]
    split: [null]
    chat_template: [null]
    template_date: [null]
    code: [null]
    fill_in_middle: [0.5]
    fix_text: [false]
    max_broken: [0.05]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16]
    memory: [null]
  ExportOptions:
    to: [null, hf, adapter, gguf]
    dtype: [auto, auto, fp32, bf16, fp16, f32, f16]
    quantize: [null, q8_0, q6_k, q5_k_m, q5_k_s, q4_k_m, q4_k_s, q4_0, q3_k_l, q3_k_m, q3_k_s, q2_k]
    check: [true]
    overwrite: [false]
    public: [false]
  GenerateOptions:
    system: [null]
    max_new_tokens: [512]
    temperature: [0.0]
    top_p: [1.0]
    seed: [null]
    raw: [false]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16]
    memory: [null]
  MeasureOptions:
    max_length: [null]
    train_on_prompt: [false]
    keep_special_tokens: [false]
    prompt_column: [null]
    answer_column: [null]
    text_column: [null]
    system: [null]
    subset: [null]
    split: [null]
    chat_template: [null]
    template_date: [null]
    code: [null]
    fill_in_middle: [0.5]
    fix_text: [false]
    max_broken: [0.05]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
  Options: {}
  PrepareOptions:
    max_length: [null]
    train_on_prompt: [false]
    keep_special_tokens: [false]
    prompt_column: [null]
    answer_column: [null]
    text_column: [null]
    system: [null]
    subset: [null]
    split: [null]
    chat_template: [null]
    template_date: [null]
    code: [null]
    fill_in_middle: [0.5]
    fix_text: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
  ReplyOptions:
    system: [null]
    max_new_tokens: [512]
    temperature: [0.0]
    top_p: [1.0]
    seed: [null]
    raw: [false]
  ResumeOptions:
    device: [null, auto, cpu, cuda, mps, xla]
    devices: [null]
    ray: [null]
    memory: [null]
    keep_data: [false]
  TaskOptions:
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
  TeachOptions:
    teacher: [null]
    teacher_model: [null]
    teacher_timeout: [120]
    subject: [null]
    wordings: [null]
    write_only: [false]
    max_length: [null]
    train_on_prompt: [false]
    keep_special_tokens: [false]
    prompt_column: [null]
    answer_column: [null]
    text_column: [null]
    system: [null]
    subset: [null]
    split: [null]
    chat_template: [null]
    template_date: [null]
    code: [null]
    fill_in_middle: [0.5]
    fix_text: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16]
    memory: [null]
    method: [lora, lora, full]
    from_scratch: [false]
    rank: [16]
    alpha: [32]
    dropout: [0.0]
    target_modules: [null]
    quantize: [null, nf4, int8]
    optimizer: [adamw, adamw, adamw8bit]
    epochs: [null]
    max_steps: [null]
    max_tokens: [null]
    batch_size: [null]
    per_device_batch_size: [null]
    learning_rate: [null]
    final_learning_rate: [0.0]
    schedule: [null, constant, linear, cosine, wsd]
    warmup: [0.05]
    decay: [0.3]
    weight_decay: [null]
    betas: [null]
    epsilon: [1.0e-08]
    max_grad_norm: [1.0]
    seed: [0]
    shuffle: [true]
    stream: [false]
    weights: [null]
    eval_data: [null]
    eval_split: [null]
    eval_fraction: [null]
    eval_every: [null]
    eval_batches: [null]
    other_questions: [null]
    samples: [null]
    checkpoint_every: [null]
    keep_checkpoints: [2]
    revision: [null]
    devices: [null]
    ray: [null]
    path: [auto, auto, plain]
    matmul: [auto, auto, torch, onednn]
    pack_tokens: [null]
    narrow_weights: [null]
    recompute_layers: [null]
    offload_activations: [null]
    offload_optimizer: [null]
    stream_layers: [null]
    stream_from: [null, files, host]
    shard: [null]
  TrainOptions:
    max_length: [null]
    train_on_prompt: [false]
    keep_special_tokens: [false]
    prompt_column: [null]
    answer_column: [null]
    text_column: [null]
    system: [null]
    subset: [null]
    split: [null]
    chat_template: [null]
    template_date: [null]
    code: [null]
    fill_in_middle: [0.5]
    fix_text: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16]
    memory: [null]
    method: [lora, lora, full]
    from_scratch: [false]
    rank: [16]
    alpha: [32]
    dropout: [0.0]
    target_modules: [null]
    quantize: [null, nf4, int8]
    optimizer: [adamw, adamw, adamw8bit]
    epochs: [null]
    max_steps: [null]
    max_tokens: [null]
    batch_size: [null]
    per_device_batch_size: [null]
    learning_rate: [null]
    final_learning_rate: [0.0]
    schedule: [null, constant, linear, cosine, wsd]
    warmup: [0.05]
    decay: [0.3]
    weight_decay: [null]
    betas: [null]
    epsilon: [1.0e-08]
    max_grad_norm: [1.0]
    seed: [0]
    shuffle: [true]
    stream: [false]
    weights: [null]
    eval_data: [null]
    eval_split: [null]
    eval_fraction: [null]
    eval_every: [null]
    eval_batches: [null]
    other_questions: [null]
    samples: [null]
    checkpoint_every: [null]
    keep_checkpoints: [2]
    revision: [null]
    devices: [null]
    ray: [null]
    path: [auto, auto, plain]
    matmul: [auto, auto, torch, onednn]
    pack_tokens: [null]
    narrow_weights: [null]
    recompute_layers: [null]
    offload_activations: [null]
    offload_optimizer: [null]
    stream_layers: [null]
    stream_from: [null, files, host]
    shard: [null]
  WriteOptions:
    teacher: [null]
    teacher_model: [null]
    teacher_timeout: [120]
    subject: [null]
    wordings: [null]
    write_only: [false]
  Settings:
    max_length: [null]
    train_on_prompt: [false]
    keep_special_tokens: [false]
    prompt_column: [null]
    answer_column: [null]
    text_column: [null]
    system: [null]
    subset: [null]
    split: [null]
    chat_template: [null]
    template_date: [null]
    code: [null]
    fill_in_middle: [0.5]
    fix_text: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16]
    memory: [null]
    method: [lora, lora, full]
    from_scratch: [false]
    rank: [16]
    alpha: [32]
    dropout: [0.0]
    target_modules: [null]
    quantize: [null, nf4, int8]
    optimizer: [adamw, adamw, adamw8bit]
    epochs: [null]
    max_steps: [null]
    max_tokens: [null]
    batch_size: [null]
    per_device_batch_size: [null]
    learning_rate: [null]
    final_learning_rate: [0.0]
    schedule: [null, constant, linear, cosine, wsd]
    warmup: [0.05]
    decay: [0.3]
    weight_decay: [null]
    betas: [null]
    epsilon: [1.0e-08]
    max_grad_norm: [1.0]
    seed: [0]
    shuffle: [true]
    stream: [false]
    weights: [null]
    eval_data: [null]
    eval_split: [null]
    eval_fraction: [null]
    eval_every: [null]
    eval_batches: [null]
    other_questions: [null]
    samples: [null]
    checkpoint_every: [null]
    keep_checkpoints: [2]
    revision: [null]
    devices: [null]
    ray: [null]
    path: [auto, auto, plain]
    matmul: [auto, auto, torch, onednn]
    pack_tokens: [null]
    narrow_weights: [null]
    recompute_layers: [null]
    offload_activations: [null]
    offload_optimizer: [null]
    stream_layers: [null]
    stream_from: [null, files, host]
    shard: [null]
    model: [null]
    architecture: [null]
    phases: [null]
    data: [null]
    output: [null]
commands:
  train:
    arguments: [MODEL, DATA...]
    flags: [--output=, -o=, --config=, --overwrite, --max-length=, --train-on-prompt, --keep-special-tokens,
      --prompt-column=, --answer-column=, --text-column=, --system=, --subset=, --split=, --chat-template=,
      --template-date=, --code, --no-code, --fill-in-middle=, --fix-text, --max-broken=, --tokenizer=,
      --vocab-size=, --tasks=..., --few-shot=, --task-limit=, --task-folder=, --run-code, --questions=...,
      --device=, --precision=, --memory=, --method=, --from-scratch, --rank=, --alpha=, --dropout=,
      --target-modules=..., --quantize=, --optimizer=, --epochs=, --max-steps=, --max-tokens=, --batch-size=,
      --per-device-batch-size=, --learning-rate=, --final-learning-rate=, --schedule=, --warmup=,
      --decay=, --weight-decay=, --betas=..., --epsilon=, --max-grad-norm=, --seed=, --shuffle, --no-shuffle,
      --stream, --weights=..., --eval-data=..., --eval-split=, --eval-fraction=, --eval-every=, --eval-batches=,
      --other-questions=..., --samples=, --checkpoint-every=, --keep-checkpoints=, --revision=, --devices=,
      --ray=, --path=, --matmul=, --pack-tokens=, --narrow-weights, --no-narrow-weights, --recompute-layers=,
      --offload-activations, --no-offload-activations, --offload-optimizer, --no-offload-optimizer,
      --stream-layers=, --stream-from=, --shard, --no-shard, --json]
  teach:
    arguments: [MODEL, DOCS...]
    flags: [--output=, -o=, --config=, --overwrite, --teacher=, --teacher-model=, --teacher-timeout=,
      --subject=, --wordings=, --write-only, --max-length=, --train-on-prompt, --keep-special-tokens,
      --prompt-column=, --answer-column=, --text-column=, --system=, --subset=, --split=, --chat-template=,
      --template-date=, --code, --no-code, --fill-in-middle=, --fix-text, --max-broken=, --tokenizer=,
      --vocab-size=, --tasks=..., --few-shot=, --task-limit=, --task-folder=, --run-code, --questions=...,
      --device=, --precision=, --memory=, --method=, --from-scratch, --rank=, --alpha=, --dropout=,
      --target-modules=..., --quantize=, --optimizer=, --epochs=, --max-steps=, --max-tokens=, --batch-size=,
      --per-device-batch-size=, --learning-rate=, --final-learning-rate=, --schedule=, --warmup=,
      --decay=, --weight-decay=, --betas=..., --epsilon=, --max-grad-norm=, --seed=, --shuffle, --no-shuffle,
      --stream, --weights=..., --eval-data=..., --eval-split=, --eval-fraction=, --eval-every=, --eval-batches=,
      --other-questions=..., --samples=, --checkpoint-every=, --keep-checkpoints=, --revision=, --devices=,
      --ray=, --path=, --matmul=, --pack-tokens=, --narrow-weights, --no-narrow-weights, --recompute-layers=,
      --offload-activations, --no-offload-activations, --offload-optimizer, --no-offload-optimizer,
      --stream-layers=, --stream-from=, --shard, --no-shard, --json]
  resume:
    arguments: [RUN]
    flags: [--device=, --devices=, --ray=, --memory=, --keep-data, --json]
  plan:
    arguments: [MODEL, DATA...]
    flags: [--hardware=, --output=, -o=, --config=, --max-length=, --train-on-prompt, --keep-special-tokens,
      --prompt-column=, --answer-column=, --text-column=, --system=, --subset=, --split=, --chat-template=,
      --template-date=, --code, --no-code, --fill-in-middle=, --fix-text, --max-broken=, --tokenizer=,
      --vocab-size=, --tasks=..., --few-shot=, --task-limit=, --task-folder=, --run-code, --questions=...,
      --device=, --precision=, --memory=, --method=, --from-scratch, --rank=, --alpha=, --dropout=,
      --target-modules=..., --quantize=, --optimizer=, --epochs=, --max-steps=, --max-tokens=, --batch-size=,
      --per-device-batch-size=, --learning-rate=, --final-learning-rate=, --schedule=, --warmup=,
      --decay=, --weight-decay=, --betas=..., --epsilon=, --max-grad-norm=, --seed=, --shuffle, --no-shuffle,
      --stream, --weights=..., --eval-data=..., --eval-split=, --eval-fraction=, --eval-every=, --eval-batches=,
      --other-questions=..., --samples=, --checkpoint-every=, --keep-checkpoints=, --revision=, --devices=,
      --ray=, --path=, --matmul=, --pack-tokens=, --narrow-weights, --no-narrow-weights, --recompute-layers=,
      --offload-activations, --no-offload-activations, --offload-optimizer, --no-offload-optimizer,
      --stream-layers=, --stream-from=, --shard, --no-shard, --json]
  inspect:
    arguments: [MODEL, DATA...]
    flags: [--limit=, --html=, --max-length=, --train-on-prompt, --keep-special-tokens, --prompt-column=,
      --answer-column=, --text-column=, --system=, --subset=, --split=, --chat-template=, --template-date=,
      --code, --no-code, --fill-in-middle=, --fix-text, --max-broken=, --tokenizer=, --vocab-size=,
      --json]
  prepare:
    arguments: [MODEL, DATA...]
    flags: [--output=, -o=, --overwrite, --max-length=, --train-on-prompt, --keep-special-tokens,
      --prompt-column=, --answer-column=, --text-column=, --system=, --subset=, --split=, --chat-template=,
      --template-date=, --code, --no-code, --fill-in-middle=, --fix-text, --max-broken=, --tokenizer=,
      --vocab-size=, --json]
  evaluate:
    arguments: [TARGET]
    flags: [--data=..., --max-length=, --train-on-prompt, --keep-special-tokens, --prompt-column=,
      --answer-column=, --text-column=, --system=, --subset=, --split=, --chat-template=, --template-date=,
      --code, --no-code, --fill-in-middle=, --fix-text, --max-broken=, --tasks=..., --few-shot=, --task-limit=,
      --task-folder=, --run-code, --questions=..., --device=, --precision=, --memory=, --json]
  generate:
    arguments: [TARGET, PROMPT]
    flags: [--system=, --max-new-tokens=, --temperature=, --top-p=, --seed=, --raw, --device=, --precision=,
      --memory=, --json]
  chat:
    arguments: [TARGET]
    flags: [--system=, --max-new-tokens=, --temperature=, --top-p=, --seed=, --raw, --device=, --precision=,
      --memory=]
  export:
    arguments: [TARGET]
    flags: [--output=, -o=, --to=, --dtype=, --quantize=, --check, --no-check, --overwrite, --public,
      --json]
  import-config:
    arguments: [FILES...]
    flags: [--output=, -o=, --overwrite, --json]
  doctor:
    arguments: []
    flags: [--json]
json:
  train: [eval_loss_after, eval_loss_before, eval_losses, leaks_after, leaks_before, memory_plan,
    memory_plan.activations, memory_plan.gradients, memory_plan.logits, memory_plan.optimizer, memory_plan.other,
    memory_plan.weights, next_line_after, next_line_before, output, path, peak_memory_bytes, planned_memory_bytes,
    recall_after, recall_before, scores_before, scores_before.eval_loss, skipped_steps, state_bytes,
    steps, tasks, tokens, train_seconds]
  resume: [eval_loss_after, eval_loss_before, eval_losses, leaks_after, leaks_before, memory_plan,
    memory_plan.activations, memory_plan.gradients, memory_plan.logits, memory_plan.optimizer, memory_plan.other,
    memory_plan.weights, next_line_after, next_line_before, output, path, peak_memory_bytes, planned_memory_bytes,
    recall_after, recall_before, scores_before, scores_before.eval_loss, skipped_steps, state_bytes,
    steps, tasks, tokens, train_seconds]
  plan: [budget_bytes, device_memory, device_memory.evaluation, device_memory.evaluation.activations,
    device_memory.evaluation.gradients, device_memory.evaluation.logits, device_memory.evaluation.optimizer,
    device_memory.evaluation.other, device_memory.evaluation.weights, device_memory.training, device_memory.training.activations,
    device_memory.training.gradients, device_memory.training.logits, device_memory.training.optimizer,
    device_memory.training.other, device_memory.training.weights, devices, disk_bytes, disk_bytes.export,
    disk_bytes.model, disk_bytes.run, fits, hardware, host_budget_bytes, host_memory, host_memory.export,
    host_memory.export.activations, host_memory.export.gradients, host_memory.export.logits, host_memory.export.optimizer,
    host_memory.export.other, host_memory.export.weights, keep_pages, layers, levers, levers.narrow_weights,
    levers.offload_activations, levers.offload_optimizer, levers.pack_tokens, levers.recompute_layers,
    levers.shard, levers.stream_from, levers.stream_layers, longest, measured, naive_memory, naive_memory.activations,
    naive_memory.gradients, naive_memory.logits, naive_memory.optimizer, naive_memory.other, naive_memory.weights,
    parameters, peak_memory_bytes, precision, seconds, step_seconds, steps, suggestions, trainable_parameters]
  inspect: [cut, duplicates, examples, examples.file, examples.ids, examples.pieces, examples.row,
    examples.trained, longest, read, skipped, skipped.file, skipped.reason, skipped.row, tokens, trained_tokens,
    used]
  prepare: [bytes, files, output]
  evaluate: [answers, answers.answer, answers.question, answers.reply, answers.right, base, base_tasks,
    examples, lines, loss, next_line, perplexity, recall, tasks, tokens]
  generate: [stopped, text]
  export: [bytes, files, output]
  import-config: [config, config.architecture, config.architecture.activation_function, config.architecture.hidden_size,
    config.architecture.initializer_range, config.architecture.layer_norm_epsilon, config.architecture.max_position_embeddings,
    config.architecture.model_type, config.architecture.n_inner, config.architecture.num_attention_heads,
    config.architecture.num_hidden_layers, config.architecture.tie_word_embeddings, config.architecture.vocab_size,
    config.from_scratch, config.max_steps, dropped, dropped.file, dropped.key, dropped.reason, missing,
    output]
  doctor: [findings, findings.detail, findings.remedy, findings.subject, ok]
