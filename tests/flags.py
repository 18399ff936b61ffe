def override_flag(arguments, flag, value):
    """Return `arguments` with the value after `flag` replaced. The command line rejects a repeated flag."""
    index = arguments.index(flag) + 1
    return (*arguments[:index], value, *arguments[index + 1 :])
