format: 1
model: <root>/scratch/model
data: [<root>/prepared]
rank: 2
max_steps: 6
learning_rate: 0.01
eval_fraction: 0.1
checkpoint_every: 3
