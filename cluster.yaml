# An autoscaling GPU cluster on AWS, for `ray up cluster.yaml`. Fill in the five values that say CHANGE-ME;
# docs/guides/launch-on-aws.md describes each one. This file has not been launched on AWS.
cluster_name: tumorboard
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # a stopped node's disk would keep the scans that it downloaded

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # the head node runs only the driver
    node_config: &node
      InstanceType: m6i.2xlarge
      ImageId: ami-CHANGE-ME
      SecurityGroupIds: [sg-CHANGE-ME] # without this, Ray creates a group that opens SSH to the internet
      IamInstanceProfile: {Name: CHANGE-ME}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *node
      InstanceType: g5.2xlarge
      IamInstanceProfile: {Name: CHANGE-ME} # unlike the head, a worker needs only the storage
      InstanceMarketOptions: {MarketType: spot} # remove this line for on-demand instances

file_mounts: # only the code, so that scans in the checkout are not uploaded
  ~/tumorboard/platform: ./platform
  ~/tumorboard/search_spaces: ./search_spaces
  ~/tumorboard/jobs: ./jobs
  ~/tumorboard/serve: ./serve
  ~/tumorboard/pyproject.toml: ./pyproject.toml
  ~/tumorboard/constraints.txt: ./constraints.txt
  ~/tumorboard/README.md: ./README.md
rsync_exclude: ["**/__pycache__"]

# Ray requires the head's exact Python and Ray versions on every node, however much later that node starts.
setup_commands:
  - python3 -m venv ~/installer && ~/installer/bin/pip install --quiet --constraint ~/tumorboard/constraints.txt uv
  - ~/installer/bin/uv venv --allow-existing --python 3.14.8 ~/venv
  - >-
    ~/installer/bin/uv pip install --quiet --python ~/venv/bin/python --constraints ~/tumorboard/constraints.txt
    --editable ~/tumorboard boto3
  - >-
    echo 'export PATH=~/venv/bin:$PATH TUMORBOARD_STORAGE=s3://CHANGE-ME/tumorboard
    AWS_EC2_METADATA_DISABLED=false RAY_AUTH_MODE=token RAY_worker_niceness=0
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9' > ~/tumorboard.env
  - grep -q tumorboard.env ~/.bashrc || echo '. ~/tumorboard.env' >> ~/.bashrc
head_setup_commands: []

# A job without --working-dir runs in the directory in which Ray was started.
head_start_ray_commands:
  - . ~/tumorboard.env && ray stop
  - >-
    . ~/tumorboard.env && cd ~/tumorboard && ulimit -n $(ulimit -Hn) &&
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - . ~/tumorboard.env && ray stop
  - . ~/tumorboard.env && cd ~/tumorboard && ulimit -n $(ulimit -Hn) && ray start --address=$RAY_HEAD_IP:6379
