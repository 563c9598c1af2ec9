image:
  # There is no public image. Build and push your own: see docs/kubernetes.md.
  repository: localhost/tunefleet
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More TUNEFLEET_* settings for every service, such as TUNEFLEET_LOG_LEVEL: DEBUG.
settings: {}

adminToken:
  # A Secret with the key admin-token. Without one, a token is generated.
  existingSecret: ""

postgres:
  # A Secret whose key database-url is postgresql://USER:PASSWORD@HOST/NAME.
  # With one, the built-in server and the rest of this section are left out.
  existingSecret: ""
  image: postgres:17-bookworm
  storage: 20Gi
  storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}

# A pooler in front of the built-in PostgreSQL, for more than about 80 workers.
# Build the image with PACKAGES=pgbouncer for it.
pgbouncer:
  enabled: false
  resources:
    requests: {cpu: 250m, memory: 64Mi}

redis:
  # A Secret whose key broker-url is redis://:PASSWORD@HOST:6379/0.
  existingSecret: ""
  image: redis:7.4-bookworm
  resources:
    requests: {cpu: 50m, memory: 64Mi}

# Keeps large files out of the database.
blobStore:
  # Like s3://BUCKET/PREFIX?endpoint=https://HOST&region=us-east-1. The bucket must exist.
  url: ""
  # A Secret with the keys blob-access-key and blob-secret-key.
  existingSecret: ""

api:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 512Mi}

scheduler:
  replicas: 1
  resources:
    requests: {cpu: 500m, memory: 1Gi}

build:
  replicas: 2
  # With KEDA, workers scale between replicas and maxReplicas.
  maxReplicas: 8
  # A worker runs one build for each core of its limit, given 1 GiB for each. Its builds share
  # what is left of its memory limit after 512 MiB.
  resources:
    requests: {cpu: 2, memory: 3Gi}
    limits: {cpu: 2, memory: 6Gi}
  nodeSelector: {}
  tolerations: []

# One Deployment for each. All of a pool's nodes must have the same hardware.
measurePools:
  - name: cpu
    kind: cpu
    # What jobs give as their device. They wait for it even while the pool has no pod.
    deviceClass: cpu-pool-2c
    replicas: 1
    maxReplicas: 4
    cores: 2
    memory: 4Gi
    nodeSelector: {}
    tolerations: []
  # For a GPU pool, build the image with EXTRAS=cuda.
  # - name: h100
  #   kind: cuda
  #   deviceClass: cuda-h100
  #   replicas: 0
  #   cores: 2
  #   memory: 16Gi
  #   nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  #   tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

flower:
  enabled: true
  resources:
    requests: {cpu: 50m, memory: 192Mi}

networkPolicy:
  enabled: true

ingress:
  enabled: false
  className: ""
  annotations: {}
  host: ""
  # Without one, Flower is not exposed.
  flowerHost: ""
  tlsSecret: ""

serviceMonitor:
  enabled: false
  labels: {}

keda:
  enabled: false
  # Where KEDA runs, so that the NetworkPolicy lets it reach the built-in PostgreSQL.
  namespace: keda
  trialsPerReplica: 256
