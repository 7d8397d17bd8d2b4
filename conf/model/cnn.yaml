# @package _global_
# Convolutions over an image, with more stages for a larger one. A table's other columns go into the hidden layer.
model:
  width: 32
  depth: 1 # convolutions in each stage
  dropout: 0.25
  batch_norm: true
  layers:
    - name: stages
      layer: ConvStages
      inputs: [images]
      width: ${model.width}
      depth: ${model.depth}
      batch_norm: ${model.batch_norm}
    - {name: flat, layer: Flatten}
    - {name: hidden, layer: Linear, inputs: [flat, tabular], out_features: 128}
    - {name: activation, layer: ReLU}
    - {name: dropout, layer: Dropout, p: "${model.dropout}"}
    - {name: head, layer: Linear}
train:
  epochs: 10
