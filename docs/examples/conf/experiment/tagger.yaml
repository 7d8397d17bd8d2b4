# @package _global_
defaults:
  - override /data: custom
  - override /model: custom
  - override /task: custom
  - override /sampler: bucket

pretrained: sentence-transformers/all-MiniLM-L6-v2

data:
  classes: [O, B-PLACE, I-PLACE, B-DATE]
  train: &sentences
    _target_: tagger.Sentences
    path: conll/train.txt # made-up sentences
    pretrained: ${pretrained}
    tags: ${data.classes}
  val:
    news: {<<: *sentences, path: conll/news.txt}
    chat: {<<: *sentences, path: conll/chat.txt}
  collate: {_target_: tagger.pad}
  split: {test: 0}
sampler: {max_tokens: 96}
model:
  _target_: transformers.AutoModelForTokenClassification.from_pretrained
  _args_: ["${pretrained}"]
  num_labels: 4
task: {_target_: tagger.Tagging, tags: "${data.classes}"}
optimizer: {lr: 3.0e-4}
train:
  epochs: 8
  monitor: val/chat/f1
