"""The `agreement` task: whether the model's answers about whole studies agree with the findings flagged in them."""
