# @package _global_
# A decoder-only transformer that predicts the next character of data=text.
model:
  width: 128
  depth: 3
  heads: 4
  dropout: 0.0
  layers:
    - name: tokens
      layer: Embedding
      embedding_dim: ${model.width}
      initializer: {weight: {init_func: normal, param: {std: 0.02}}}
    - {name: positions, layer: AddPositions}
    - name: blocks
      repeat: ${model.depth}
      layers:
        - name: attention
          residual: true
          layers:
            - {name: norm, layer: LayerNorm}
            - {name: mix, layer: CausalAttention, heads: "${model.heads}"}
            - {name: dropout, layer: Dropout, p: "${model.dropout}"}
        - name: feed_forward
          residual: true
          layers:
            - {name: norm, layer: LayerNorm}
            - {name: mix, layer: FeedForward}
            - {name: dropout, layer: Dropout, p: "${model.dropout}"}
    - {name: norm, layer: LayerNorm}
    - {name: head, layer: Linear}
train:
  epochs: 2
  batch_size: 16
  ema: 0.98 # an EMA helps as learning rate decay would, at whichever step the run ends
