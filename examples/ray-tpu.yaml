# A TPU v4-32 pod on Google Cloud: four hosts with four chips each. This file has not been run.
#   ray up ray-tpu.yaml
#   ray exec ray-tpu.yaml 'tunesmith train MODEL gs://bucket/data -o gs://bucket/run \
#       --ray auto --device xla --devices 4'
cluster_name: tunesmith-tpu
max_workers: 1
provider:
  type: gcp
  region: us-central2
  availability_zone: us-central2-b
  project_id: YOUR-PROJECT
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 16}
    node_config:
      machineType: n2-standard-16
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 500
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  pod:  # Ray counts a whole pod as one node
    min_workers: 1
    max_workers: 1
    resources: {TPU: 4}
    node_config: {acceleratorType: v4-32, runtimeVersion: tpu-ubuntu2204-base}

file_mounts: {~/tunesmith: ..}  # your clone
rsync_filter: [.gitignore]
setup_commands:
  - curl -LsSf https://astral.sh/uv/install.sh | sh
  - ~/.local/bin/uv venv --python 3.11 --seed --allow-existing ~/env
  - grep -q env/bin/activate ~/.bashrc || echo 'source ~/env/bin/activate' >> ~/.bashrc
  - ~/env/bin/pip install torch==2.9.0 "torch_xla[tpu]==2.9.0" "ray[default]" "$HOME/tunesmith[ray,gcs]"
