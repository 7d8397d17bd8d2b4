# @package _global_
defaults:
  - override /data: table

data:
  path: mail.csv # made-up rows
  target: folder
  fields:
    - {column: sender, type: mail.Domain}
