# Histograms of the weights and their gradients.
histograms:
  _logger_: true
  every: null  # steps; null is at each validation
