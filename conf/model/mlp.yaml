# Hidden layers over all fields, each encoded as flat features.
width: 128
depth: 2
dropout: 0.1
batch_norm: false
activation: ReLU
embedding: 64
layers:
  - name: hidden
    inputs: [features]
    repeat: ${model.depth}
    layers:
      - {name: linear, layer: Linear, out_features: "${model.width}"}
      - {name: norm, layer: BatchNorm1d, when: "${model.batch_norm}"}
      - {name: activation, layer: "${model.activation}"}
      - {name: dropout, layer: Dropout, p: "${model.dropout}"}
  - {name: head, layer: Linear}
