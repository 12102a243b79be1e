# One model over two nodes of eight GPUs. Needs the LeaderWorkerSet controller. See docs/deploying.md.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: lockstep-group
spec:
  replicas: 1
  startupPolicy: LeaderCreated  # the leader is not ready until its workers have joined
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app.kubernetes.io/name: lockstep-group, role: leader}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
      spec:
        <<: &pod
          terminationGracePeriodSeconds: 120
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - {name: data, emptyDir: {}}  # use a PersistentVolumeClaim to keep weights and compiled kernels
            - {name: run, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}  # for NCCL
        containers:
          - <<: &launcher
              name: lockstep
              image: lockstep:cuda
              args:
                - --model-id=meta-llama/Llama-3.1-405B-Instruct-FP8
                - --num-shard=16
                - --nnodes=$(LWS_GROUP_SIZE)
                - --node-rank=$(LWS_WORKER_INDEX)
                - --master-addr=$(LWS_LEADER_ADDRESS)
                - --hostname=0.0.0.0
                - --port=8080
                - --startup-timeout=7200
                - --graceful-termination-timeout=90
                - --json-output
              env:
                - name: LOCKSTEP_SECRET
                  valueFrom: {secretKeyRef: {name: lockstep, key: node-secret}}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: lockstep, key: hf-token, optional: true}}
                - name: API_KEY
                  valueFrom: {secretKeyRef: {name: lockstep, key: api-key}}
              resources:
                requests: {cpu: "16", memory: 128Gi}
                limits: {nvidia.com/gpu: 8, memory: 128Gi}
              lifecycle:
                preStop: {exec: {command: [sleep, "10"]}}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: run, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
            ports:
              - {name: http, containerPort: 8080}
            startupProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2880
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
            livenessProbe:
              httpGet: {path: /info, port: http}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 6
    # Workers open no HTTP port, so they have no probes: the leader names one that dies or sticks.
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/name: lockstep-group, role: worker}
      spec:
        <<: *pod
        containers:
          - *launcher
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-leader
spec:
  selector: {app.kubernetes.io/name: lockstep-group, role: leader}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Traffic between the nodes is not encrypted, and the collectives trust whoever reaches them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-group
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: lockstep-group}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: lockstep-group}
    - ports:
        - {port: 8080, protocol: TCP}
