"""`hfgen check`: each method's fast path against its plain one, on this machine."""
