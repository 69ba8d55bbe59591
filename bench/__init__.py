"""Speed and accuracy measurements. Run each from the checkout, as in `python -m bench.attention`."""
