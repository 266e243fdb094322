# A name on the Hugging Face hub, or a folder under /home/baton/.cache. It is fixed at installation.
model: ibm-granite/granite-3.1-1b-a400m-instruct
# A hub model's branch, tag or commit, which is fixed too. With a commit, a pod that starts later cannot
# download other weights than the rest, for which it would be refused.
revision: ""

image:
  # Built from deploy/Dockerfile.
  repository: baton
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Options of `baton coordinator` that shape the workers, such as `max-context: 8192`. A change rolls
# every pod.
options: {}

coordinator:
  # One leads, and the others forward to it.
  replicas: 2
  # Its other options, such as `max-queue: 1000`.
  options: {}
  # More variables, in Kubernetes' form, such as OTEL_EXPORTER_OTLP_ENDPOINT.
  env: []
  resources:
    requests: {cpu: "2", memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# Copies of the model, by role. A group has hosts × ranksPerHost ranks, each with a GPU. A host is
# one pod, and a group of several needs the LeaderWorkerSet controller.
groups:
  both:
    replicas: 1
    # If this is above `replicas`, they are scaled between the two on the depth of the queue.
    maxReplicas: 0
    hosts: 1
    ranksPerHost: 1
    tensorParallel: false
  prefill: {replicas: 0, maxReplicas: 0, hosts: 1, ranksPerHost: 1, tensorParallel: false}
  generation: {replicas: 0, maxReplicas: 0, hosts: 1, ranksPerHost: 1, tensorParallel: false}

autoscaling:
  # Requests that may wait for each group before another is added.
  queuePerGroup: 8

worker:
  # Or cpu, which asks for no GPU.
  device: cuda
  gpuResource: nvidia.com/gpu
  # Whether a roll starts a new group before it stops an old one, for which GPUs must be free.
  surge: true
  # The longest that a download and a load may take.
  startupSeconds: 3600
  # Options of `baton worker`, such as `kv-cache: fp8`.
  options: {}
  env:
    # NCCL's sockets take no secret, so they stay behind the NetworkPolicy.
    - {name: NCCL_SOCKET_IFNAME, value: eth0}
  # The GPUs are added to these.
  resources:
    requests: {cpu: "4", memory: 8Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cache:
  # A ReadWriteMany claim for models and compiled kernels. Without one each pod downloads its own.
  claim: ""

secrets:
  # A Secret with `secret`, `api-key` and perhaps `hf-token`. Without one the first two are generated.
  existing: ""
  requireApiKey: true
  # A Secret of type kubernetes.io/tls, with which both public ports take only TLS.
  tls: ""

service:
  type: ClusterIP
  http: 8000
  grpc: 50051

shutdown:
  # How long a coordinator goes on taking requests while Services learn that it is going.
  preStopSeconds: 5
  # How long requests are then waited for.
  drainSeconds: 60

networkPolicy:
  enabled: true
  # Who may reach the public ports, as a policy's `from`, Prometheus included. Anyone, if empty.
  clients: []

serviceMonitor:
  enabled: false
  labels: {}
  # How Prometheus checks the certificate, if there is one.
  tlsConfig: {}
