"""The conformal quantile of any scores: its rank, its rules and its selection."""
