"""The learning rate range test (Smith 2015): a few steps at rising rates, and the rate that their losses suggest."""
