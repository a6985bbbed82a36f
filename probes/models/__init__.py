"""Running a causal language model: tokens in, residuals and completions out."""
