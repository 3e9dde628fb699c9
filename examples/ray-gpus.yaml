# Two hosts with eight H100s each, on AWS. This file has not been run.
#   ray up ray-gpus.yaml
#   ray exec ray-gpus.yaml 'tunesmith train MODEL s3://bucket/data -o s3://bucket/run \
#       --ray auto --device cuda --devices 16'
cluster_name: tunesmith-gpus
max_workers: 2
provider: {type: aws, region: us-east-1}
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:  # tokenises, and trains nothing
    node_config:
      InstanceType: m7i.4xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000}}]
  gpus:
    min_workers: 2
    max_workers: 2
    node_config:
      InstanceType: p5.48xlarge
      IamInstanceProfile: {Name: ROLE-THAT-MAY-WRITE-THE-BUCKET}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 3000}}]

file_mounts: {~/tunesmith: ..}  # your clone
rsync_filter: [.gitignore]
setup_commands:
  - pip install "$HOME/tunesmith[ray,s3]" "ray[default]"
