# docs/sweeps.md explains each key. seed, prune_at and keep are part of a study's id, so their defaults must not change.
_target_: runner.sweep.search.Search
n_trials: 20
seed: 0
prune_at: [0.1, 0.3]
keep: 0.25
mean_over: []  # swept keys, such as seed, that are averaged over and not searched
params: null
