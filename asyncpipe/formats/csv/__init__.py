"""CSV: `layout` detects the delimiter and header, `rows` splits lines, `table` names the cells."""
