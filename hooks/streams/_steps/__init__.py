"""The steps that make a stream's rows: a source in the order of a pass, a mix, and packing."""
