# Run from the repository's root: TUMORBOARD_MODEL=production serve run serve/config.yaml
http_options:
  host: 127.0.0.1 # Any address other than loopback needs TUMORBOARD_API_KEY.
  port: 8000

applications:
  - name: tumorboard
    import_path: serve.app:app
    runtime_env:
      env_vars:
        PYTHONPATH: platform
    args: # Also accepts any server setting, such as keep_images or max_replicas.
      model: null # A run, an alias or a model directory. Default: TUMORBOARD_MODEL.
      storage: null # Default: TUMORBOARD_STORAGE, or ./runs if that is not set.
