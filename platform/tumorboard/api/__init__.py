"""The functions of the Python API, which `tumorboard` exports.

Each function imports its implementation when it is called, so that `import tumorboard` stays fast.
"""
