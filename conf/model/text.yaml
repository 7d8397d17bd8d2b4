# @package _global_
# One encoder reads every text column, and a pair's vectors are compared. The other columns go into the hidden layer.
model:
  width: 128
  dropout: 0.3
  layers:
    - {name: pool, layer: TextPool, inputs: [texts], width: "${model.width}"}
    - {name: compare, layer: Compare}
    - {name: hidden, layer: Linear, inputs: [compare, tabular], out_features: 256}
    - {name: activation, layer: ReLU}
    - {name: dropout, layer: Dropout, p: "${model.dropout}"}
    - {name: head, layer: Linear}
train:
  epochs: 10
