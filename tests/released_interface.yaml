# Written by tests/interface.py from a release. Never edit it to make a test pass.
names:
  tunesmith: [Interrupted, Model, Run, TunesmithError, __version__, chat, compare, doctor, evaluate,
    export, generate, import_config, inspect, load, plan, predict, prepare, resume, serve, teach,
    train]
  tunesmith.errors: [TunesmithError, ConfigError, DataError, ModelError, RunError, FitError, TrainingError,
    TeacherError, ExportError, StorageError, Interrupted]
signatures:
  chat:
    positional: [target]
    keyword: ['**']
  compare:
    positional: [targets, data=None]
    keyword: [html=None, map_record=None, '**']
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
    keyword: [tools=(), images=(), on_text=None, '**']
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
  predict:
    positional: [target, data, output]
    keyword: ['**']
  prepare:
    positional: [model, data, output]
    keyword: [overwrite=False, map_record=None, '**']
  resume:
    positional: [run]
    keyword: [data=None, map_record=None, reward=(), callbacks=(), '**']
  serve:
    positional: [targets]
    keyword: [block=True, '**']
  teach:
    positional: [model, docs]
    keyword: [output=None, config=None, overwrite=False, '**']
  train:
    positional: [model=None, data=None]
    keyword: [output=None, eval_data=None, config=None, overwrite=False, map_record=None, '**']
  Model.generate:
    positional: [self, prompt]
    keyword: [tools=(), images=(), on_text=None, '**']
  Model.predict:
    positional: [self, data, output]
    keyword: ['**']
  Model.chat:
    positional: [self]
    keyword: ['**']
  Model.evaluate:
    positional: [self, data=None]
    keyword: [map_record=None, '**']
  Model.export:
    positional: [self, output]
    keyword: ['**']
types:
  Summary: [steps, tokens, train_seconds, peak_memory_bytes, planned_memory_bytes, state_bytes, eval_loss_before,
    eval_loss_after, skipped_steps, path, eval_losses, tasks, scores_before, recall_before, recall_after,
    leaks_before, leaks_after, next_line_before, next_line_after, memory_plan, objective, result_step,
    best_step, stopped_early, stopped_by_callback, recall_open_book, eval_loss_change, chat_loss_before,
    chat_loss_after, check_seconds, metrics_before, metrics, intervals, metric_change, verdict]
  Verdict: [status, reasons, next, causes]
  Plan: [fits, peak_memory_bytes, budget_bytes, parameters, trainable_parameters, levers, keep_pages,
    device_memory, host_memory, host_budget_bytes, naive_memory, disk_bytes, step_seconds, steps,
    seconds, longest, layers, hardware, devices, precision, measured, suggestions]
  MemoryOptions: [pack_tokens, narrow_weights, recompute_layers, offload_activations, offload_optimizer,
    stream_layers, stream_from, shard]
  Memory: [weights, gradients, optimizer, activations, logits, other, total]
  Inspection: [read, used, cut, skipped, duplicates, tokens, trained_tokens, longest, examples, warnings]
  Skipped: [file, row, reason]
  InspectedSequence: [file, row, ids, trained, pieces, role]
  Evaluation: [loss, perplexity, examples, tokens, next_line, lines, recall, answers, tasks, base,
    base_tasks, metrics, intervals, replies, unstopped, confusions]
  Answered: [question, answer, reply, right]
  Confusion: [answer, reply, count]
  Comparison: [metric, rows, models, tests, differences]
  Compared: [name, is_base, loss, metrics, intervals, unstopped]
  PairedTest: [first, second, change, low, high, p, better]
  DifferingRow: [prompt, answer, replies, scores]
  Reply: [stopped, ids, probability, text]
  Predictions: [output, rows, failed, cut, resumed, seconds]
  Server: [url, models]
  Imported: [output, config, dropped, missing]
  Dropped: [file, key, reason, changes_result]
  Diagnosis: [ok, findings]
  Finding: [subject, detail, remedy]
options:
  train:
    reward: [null]
    max_new_tokens: [null]
    teacher: [null]
    teacher_model: [null]
    teacher_timeout: [120]
    teacher_extra_body: [null]
    beta: [null]
    simpo_gamma: [0.5]
    generations: [8]
    temperature: [1.0]
    top_logits: [32]
    teacher_writes: [false]
    objective: [auto, auto, sft, dpo, orpo, simpo, kto, distill, grpo]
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
    encoding: [null]
    remove_secrets: [false]
    fix_text: [false]
    max_image_size: [null]
    fetch_images: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    metric: [null]
    samples: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
    method: [lora, lora, full]
    from_scratch: [false]
    rank: [16]
    alpha: [32]
    dropout: [0.0]
    target_modules: [null]
    dora: [false]
    rslora: [false]
    add_tokens: [null]
    train_embeddings: [false]
    train_vision: [false]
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
    stratify: [null]
    eval_every: [null]
    eval_batches: [null]
    other_questions: [null]
    passages: [null]
    keep: [null, best, last]
    patience: [null]
    checkpoint_every: [null]
    keep_checkpoints: [2]
    report_to: [null]
    project: [null]
    callbacks: [null]
    revision: [null]
    devices: [null]
    ray: [null]
    path: [auto, auto, plain]
    matmul: [auto, auto, torch, onednn, native]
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
    initial_adapter: [null]
    data: [null]
    output: [null]
  teach:
    reward: [null]
    max_new_tokens: [null]
    teacher: [null]
    teacher_model: [null]
    teacher_timeout: [120]
    teacher_extra_body: [null]
    subject: [null]
    wordings: [null]
    unknown_reply: [I don't know.]
    write_only: [false]
    beta: [null]
    simpo_gamma: [0.5]
    generations: [8]
    temperature: [1.0]
    top_logits: [32]
    teacher_writes: [false]
    objective: [auto, auto, sft, dpo, orpo, simpo, kto, distill, grpo]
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
    encoding: [null]
    remove_secrets: [false]
    fix_text: [false]
    max_image_size: [null]
    fetch_images: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    metric: [null]
    samples: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
    method: [lora, lora, full]
    from_scratch: [false]
    rank: [16]
    alpha: [32]
    dropout: [0.0]
    target_modules: [null]
    dora: [false]
    rslora: [false]
    add_tokens: [null]
    train_embeddings: [false]
    train_vision: [false]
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
    stratify: [null]
    eval_every: [null]
    eval_batches: [null]
    other_questions: [null]
    passages: [null]
    keep: [null, best, last]
    patience: [null]
    checkpoint_every: [null]
    keep_checkpoints: [2]
    report_to: [null]
    project: [null]
    callbacks: [null]
    revision: [null]
    devices: [null]
    ray: [null]
    path: [auto, auto, plain]
    matmul: [auto, auto, torch, onednn, native]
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
    initial_adapter: [null]
    data: [null]
    output: [null]
  resume:
    epochs: [null]
    max_steps: [null]
    device: [null, auto, cpu, cuda, mps, xla]
    devices: [null]
    ray: [null]
    memory: [null]
    keep_data: [false]
  plan:
    reward: [null]
    max_new_tokens: [null]
    teacher: [null]
    teacher_model: [null]
    teacher_timeout: [120]
    teacher_extra_body: [null]
    beta: [null]
    simpo_gamma: [0.5]
    generations: [8]
    temperature: [1.0]
    top_logits: [32]
    teacher_writes: [false]
    objective: [auto, auto, sft, dpo, orpo, simpo, kto, distill, grpo]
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
    encoding: [null]
    remove_secrets: [false]
    fix_text: [false]
    max_image_size: [null]
    fetch_images: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    metric: [null]
    samples: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
    method: [lora, lora, full]
    from_scratch: [false]
    rank: [16]
    alpha: [32]
    dropout: [0.0]
    target_modules: [null]
    dora: [false]
    rslora: [false]
    add_tokens: [null]
    train_embeddings: [false]
    train_vision: [false]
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
    stratify: [null]
    eval_every: [null]
    eval_batches: [null]
    other_questions: [null]
    passages: [null]
    keep: [null, best, last]
    patience: [null]
    checkpoint_every: [null]
    keep_checkpoints: [2]
    report_to: [null]
    project: [null]
    callbacks: [null]
    revision: [null]
    devices: [null]
    ray: [null]
    path: [auto, auto, plain]
    matmul: [auto, auto, torch, onednn, native]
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
    initial_adapter: [null]
    data: [null]
    output: [null]
  inspect:
    objective: [auto, auto, sft, dpo, orpo, simpo, kto, distill, grpo]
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
    encoding: [null]
    remove_secrets: [false]
    fix_text: [false]
    max_image_size: [null]
    fetch_images: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
  prepare:
    objective: [auto, auto, sft, dpo, orpo, simpo, kto, distill, grpo]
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
    encoding: [null]
    remove_secrets: [false]
    fix_text: [false]
    max_image_size: [null]
    fetch_images: [false]
    max_broken: [0.05]
    tokenizer: [null]
    vocab_size: [null]
  evaluate:
    objective: [auto, auto, sft, dpo, orpo, simpo, kto, distill, grpo]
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
    encoding: [null]
    remove_secrets: [false]
    fix_text: [false]
    max_image_size: [null]
    fetch_images: [false]
    max_broken: [0.05]
    tasks: [null]
    few_shot: [null]
    task_limit: [null]
    task_folder: [null]
    run_code: [false]
    questions: [null]
    metric: [null]
    samples: [null]
    reward: [null]
    max_new_tokens: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
  compare:
    objective: [auto, auto, sft, dpo, orpo, simpo, kto, distill, grpo]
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
    encoding: [null]
    remove_secrets: [false]
    fix_text: [false]
    max_image_size: [null]
    fetch_images: [false]
    max_broken: [0.05]
    metric: [null]
    samples: [null]
    reward: [null]
    max_new_tokens: [null]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
  generate:
    system: [null]
    max_new_tokens: [512]
    temperature: [0.0]
    top_p: [1.0]
    seed: [null]
    raw: [false]
    fetch_images: [false]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
  chat:
    system: [null]
    max_new_tokens: [512]
    temperature: [0.0]
    top_p: [1.0]
    seed: [null]
    raw: [false]
    fetch_images: [false]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
  predict:
    system: [null]
    max_new_tokens: [512]
    temperature: [0.0]
    top_p: [1.0]
    seed: [null]
    raw: [false]
    fetch_images: [false]
    prompt_column: [null]
    known_labels: [false]
    labels: [null]
    subset: [null]
    split: [null]
    encoding: [null]
    max_broken: [0.05]
    overwrite: [false]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
  serve:
    port: [8000]
    host: [127.0.0.1]
    api_key: [null]
    base: [true]
    max_length: [null]
    max_batch: [32]
    max_queue: [256]
    device: [auto, auto, cpu, cuda, mps, xla]
    precision: [auto, auto, fp32, bf16, fp16, int16]
    memory: [null]
  export:
    to: [null, hf, adapter, gguf]
    dtype: [auto, auto, fp32, bf16, fp16, f32, f16]
    quantize: [null, q8_0, q6_k, q5_k_m, q5_k_s, q4_k_m, q4_k_s, q4_0, q3_k_l, q3_k_m, q3_k_s, q2_k]
    check: [true]
    overwrite: [false]
    public: [false]
commands:
  train:
    arguments: [MODEL, DATA...]
    flags: [--output=, -o=, --config=, --overwrite, --method=, --quantize=, --epochs=, --learning-rate=,
      --batch-size=, --max-length=, --rank=, --eval-data=..., --prompt-column=, --answer-column=,
      --alpha=, --dropout=, --target-modules=..., --dora, --rslora, --train-embeddings, --objective=,
      --beta=, --simpo-gamma=, --reward=..., --generations=, --max-new-tokens=, --temperature=, --teacher=,
      --teacher-writes, --top-logits=, --teacher-model=, --teacher-timeout=, --teacher-extra-body=,
      --max-steps=, --max-tokens=, --per-device-batch-size=, --seed=, --schedule=, --warmup=, --decay=,
      --final-learning-rate=, --optimizer=, --weight-decay=, --betas=..., --epsilon=, --max-grad-norm=,
      --text-column=, --subset=, --split=, --encoding=, --max-broken=, --fix-text, --remove-secrets,
      --code, --no-code, --fill-in-middle=, --weights=..., --shuffle, --no-shuffle, --stream, --system=,
      --chat-template=, --template-date=, --train-on-prompt, --keep-special-tokens, --add-tokens=...,
      --max-image-size=, --train-vision, --fetch-images, --metric=, --eval-split=, --eval-fraction=,
      --stratify, --no-stratify, --eval-every=, --eval-batches=, --samples=, --questions=..., --other-questions=...,
      --passages=..., --tasks=..., --few-shot=, --task-limit=, --task-folder=, --run-code, --keep=,
      --patience=, --checkpoint-every=, --keep-checkpoints=, --report-to=..., --project=, --callbacks=...,
      --revision=, --from-scratch, --tokenizer=, --vocab-size=, --device=, --devices=, --precision=,
      --memory=, --ray=, --pack-tokens=, --recompute-layers=, --offload-activations, --no-offload-activations,
      --offload-optimizer, --no-offload-optimizer, --stream-layers=, --stream-from=, --narrow-weights,
      --no-narrow-weights, --shard, --no-shard, --path=, --matmul=, --json]
  teach:
    arguments: [MODEL, DOCS...]
    flags: [--output=, -o=, --config=, --overwrite, --teacher=, --subject=, --questions=..., --write-only,
      --method=, --quantize=, --epochs=, --learning-rate=, --rank=, --alpha=, --dropout=, --target-modules=...,
      --dora, --rslora, --train-embeddings, --objective=, --teacher-model=, --teacher-timeout=, --teacher-extra-body=,
      --wordings=, --unknown-reply=, --max-steps=, --max-tokens=, --batch-size=, --per-device-batch-size=,
      --seed=, --schedule=, --warmup=, --decay=, --final-learning-rate=, --optimizer=, --weight-decay=,
      --betas=..., --epsilon=, --max-grad-norm=, --prompt-column=, --answer-column=, --text-column=,
      --subset=, --split=, --encoding=, --max-broken=, --fix-text, --remove-secrets, --code, --no-code,
      --fill-in-middle=, --weights=..., --shuffle, --no-shuffle, --stream, --max-length=, --system=,
      --chat-template=, --template-date=, --train-on-prompt, --keep-special-tokens, --add-tokens=...,
      --max-image-size=, --train-vision, --fetch-images, --metric=, --eval-data=..., --eval-split=,
      --eval-fraction=, --stratify, --no-stratify, --eval-every=, --eval-batches=, --samples=, --other-questions=...,
      --passages=..., --tasks=..., --few-shot=, --task-limit=, --task-folder=, --run-code, --keep=,
      --patience=, --checkpoint-every=, --keep-checkpoints=, --report-to=..., --project=, --callbacks=...,
      --revision=, --from-scratch, --tokenizer=, --vocab-size=, --device=, --devices=, --precision=,
      --memory=, --ray=, --pack-tokens=, --recompute-layers=, --offload-activations, --no-offload-activations,
      --offload-optimizer, --no-offload-optimizer, --stream-layers=, --stream-from=, --narrow-weights,
      --no-narrow-weights, --shard, --no-shard, --path=, --matmul=, --json]
  resume:
    arguments: [RUN]
    flags: [--epochs=, --max-steps=, --device=, --devices=, --memory=, --ray=, --keep-data, --json]
  plan:
    arguments: [MODEL, DATA...]
    flags: [--hardware=, --output=, -o=, --config=, --method=, --quantize=, --max-length=, --batch-size=,
      --rank=, --memory=, --devices=, --alpha=, --dropout=, --target-modules=..., --dora, --rslora,
      --train-embeddings, --objective=, --beta=, --simpo-gamma=, --reward=..., --generations=, --max-new-tokens=,
      --temperature=, --teacher=, --teacher-writes, --top-logits=, --teacher-model=, --teacher-timeout=,
      --teacher-extra-body=, --epochs=, --max-steps=, --max-tokens=, --per-device-batch-size=, --seed=,
      --learning-rate=, --schedule=, --warmup=, --decay=, --final-learning-rate=, --optimizer=, --weight-decay=,
      --betas=..., --epsilon=, --max-grad-norm=, --prompt-column=, --answer-column=, --text-column=,
      --subset=, --split=, --encoding=, --max-broken=, --fix-text, --remove-secrets, --code, --no-code,
      --fill-in-middle=, --weights=..., --shuffle, --no-shuffle, --stream, --system=, --chat-template=,
      --template-date=, --train-on-prompt, --keep-special-tokens, --add-tokens=..., --max-image-size=,
      --train-vision, --fetch-images, --metric=, --eval-data=..., --eval-split=, --eval-fraction=,
      --stratify, --no-stratify, --eval-every=, --eval-batches=, --samples=, --questions=..., --other-questions=...,
      --passages=..., --tasks=..., --few-shot=, --task-limit=, --task-folder=, --run-code, --keep=,
      --patience=, --checkpoint-every=, --keep-checkpoints=, --report-to=..., --project=, --callbacks=...,
      --revision=, --from-scratch, --tokenizer=, --vocab-size=, --device=, --precision=, --ray=, --pack-tokens=,
      --recompute-layers=, --offload-activations, --no-offload-activations, --offload-optimizer, --no-offload-optimizer,
      --stream-layers=, --stream-from=, --narrow-weights, --no-narrow-weights, --shard, --no-shard,
      --path=, --matmul=, --json]
  inspect:
    arguments: [MODEL, DATA...]
    flags: [--limit=, --html=, --prompt-column=, --answer-column=, --text-column=, --max-length=,
      --system=, --objective=, --subset=, --split=, --encoding=, --max-broken=, --fix-text, --remove-secrets,
      --code, --no-code, --fill-in-middle=, --chat-template=, --template-date=, --train-on-prompt,
      --keep-special-tokens, --max-image-size=, --fetch-images, --tokenizer=, --vocab-size=, --json]
  prepare:
    arguments: [MODEL, DATA...]
    flags: [--output=, -o=, --overwrite, --prompt-column=, --answer-column=, --text-column=, --max-length=,
      --system=, --objective=, --subset=, --split=, --encoding=, --max-broken=, --fix-text, --remove-secrets,
      --code, --no-code, --fill-in-middle=, --chat-template=, --template-date=, --train-on-prompt,
      --keep-special-tokens, --max-image-size=, --fetch-images, --tokenizer=, --vocab-size=, --json]
  evaluate:
    arguments: [TARGET]
    flags: [--data=..., --metric=, --questions=..., --tasks=..., --prompt-column=, --answer-column=,
      --objective=, --reward=..., --max-new-tokens=, --text-column=, --subset=, --split=, --encoding=,
      --max-broken=, --fix-text, --remove-secrets, --code, --no-code, --fill-in-middle=, --max-length=,
      --system=, --chat-template=, --template-date=, --train-on-prompt, --keep-special-tokens, --max-image-size=,
      --fetch-images, --samples=, --few-shot=, --task-limit=, --task-folder=, --run-code, --device=,
      --precision=, --memory=, --json]
  compare:
    arguments: [TARGETS...]
    flags: [--data=..., --html=, --metric=, --samples=, --prompt-column=, --answer-column=, --objective=,
      --reward=..., --max-new-tokens=, --text-column=, --subset=, --split=, --encoding=, --max-broken=,
      --fix-text, --remove-secrets, --code, --no-code, --fill-in-middle=, --max-length=, --system=,
      --chat-template=, --template-date=, --train-on-prompt, --keep-special-tokens, --max-image-size=,
      --fetch-images, --device=, --precision=, --memory=, --json]
  generate:
    arguments: [TARGET, PROMPT]
    flags: [--image=, --system=, --max-new-tokens=, --temperature=, --top-p=, --seed=, --raw, --fetch-images,
      --device=, --precision=, --memory=, --json]
  chat:
    arguments: [TARGET]
    flags: [--system=, --max-new-tokens=, --temperature=, --top-p=, --seed=, --raw, --fetch-images,
      --device=, --precision=, --memory=]
  predict:
    arguments: [TARGET, DATA...]
    flags: [--output=, -o=, --prompt-column=, --known-labels, --labels=..., --overwrite, --system=,
      --max-new-tokens=, --temperature=, --top-p=, --seed=, --raw, --subset=, --split=, --encoding=,
      --max-broken=, --fetch-images, --device=, --precision=, --memory=, --json]
  serve:
    arguments: [TARGETS...]
    flags: [--port=, --host=, --api-key=, --base, --no-base, --max-length=, --max-batch=, --max-queue=,
      --device=, --precision=, --memory=]
  export:
    arguments: [TARGET]
    flags: [--output=, -o=, --to=, --quantize=, --dtype=, --check, --no-check, --overwrite, --public,
      --json]
  import-config:
    arguments: [FILES...]
    flags: [--output=, -o=, --overwrite, --json]
  doctor:
    arguments: []
    flags: [--json]
json:
  train: [best_step, chat_loss_after, chat_loss_before, check_seconds, eval_loss_after, eval_loss_before,
    eval_loss_change, eval_loss_change.change, eval_loss_change.high, eval_loss_change.low, eval_loss_change.p,
    eval_loss_change.rows, eval_losses, intervals, leaks_after, leaks_before, memory_plan, memory_plan.activations,
    memory_plan.gradients, memory_plan.logits, memory_plan.optimizer, memory_plan.other, memory_plan.weights,
    metric_change, metrics, metrics_before, next_line_after, next_line_before, objective, output,
    path, peak_memory_bytes, planned_memory_bytes, recall_after, recall_before, recall_open_book,
    result_step, scores_before, scores_before.eval_exact_match, scores_before.eval_loss, skipped_steps,
    state_bytes, steps, stopped_by_callback, stopped_early, tasks, tokens, train_seconds, verdict,
    verdict.causes, verdict.next, verdict.reasons, verdict.status]
  resume: [best_step, chat_loss_after, chat_loss_before, check_seconds, eval_loss_after, eval_loss_before,
    eval_loss_change, eval_loss_change.change, eval_loss_change.high, eval_loss_change.low, eval_loss_change.p,
    eval_loss_change.rows, eval_losses, intervals, leaks_after, leaks_before, memory_plan, memory_plan.activations,
    memory_plan.gradients, memory_plan.logits, memory_plan.optimizer, memory_plan.other, memory_plan.weights,
    metric_change, metrics, metrics_before, next_line_after, next_line_before, objective, output,
    path, peak_memory_bytes, planned_memory_bytes, recall_after, recall_before, recall_open_book,
    result_step, scores_before, scores_before.eval_exact_match, scores_before.eval_loss, skipped_steps,
    state_bytes, steps, stopped_by_callback, stopped_early, tasks, tokens, train_seconds, verdict,
    verdict.causes, verdict.next, verdict.reasons, verdict.status]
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
  inspect: [cut, duplicates, examples, examples.file, examples.ids, examples.pieces, examples.role,
    examples.row, examples.trained, longest, read, skipped, skipped.file, skipped.reason, skipped.row,
    tokens, trained_tokens, used, warnings]
  prepare: [bytes, files, output]
  evaluate: [answers, answers.answer, answers.question, answers.reply, answers.right, base, base_tasks,
    confusions, examples, intervals, intervals.exact_match, lines, loss, metrics, metrics.exact_match,
    next_line, perplexity, recall, replies, tasks, tokens, unstopped]
  generate: [stopped, text]
  compare: [differences, metric, models, models.intervals, models.intervals.exact_match, models.is_base,
    models.loss, models.metrics, models.metrics.exact_match, models.name, models.unstopped, rows,
    tests, tests.better, tests.change, tests.first, tests.high, tests.low, tests.p, tests.second]
  predict: [cut, failed, output, resumed, rows, seconds]
  export: [bytes, files, output]
  import-config: [config, config.architecture, config.architecture.activation_function, config.architecture.hidden_size,
    config.architecture.initializer_range, config.architecture.layer_norm_epsilon, config.architecture.max_position_embeddings,
    config.architecture.model_type, config.architecture.n_inner, config.architecture.num_attention_heads,
    config.architecture.num_hidden_layers, config.architecture.tie_word_embeddings, config.architecture.vocab_size,
    config.from_scratch, config.max_steps, dropped, dropped.changes_result, dropped.file, dropped.key,
    dropped.reason, missing, output]
  doctor: [findings, findings.detail, findings.remedy, findings.subject, ok]
