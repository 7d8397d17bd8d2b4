"""The options of the config group `sampler`: which training rows make up each step."""
