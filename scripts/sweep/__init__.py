"""Every family, format and layout, in every engine that the summary names."""
