"""Connected components and measurements of label arrays."""
