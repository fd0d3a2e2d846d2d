import importlib.util

if importlib.util.find_spec("triton"):
    import quick_interpreter  # noqa: F401
