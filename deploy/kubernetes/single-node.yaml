# One pod on four GPUs: two replicas of two shards behind one port. See docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
spec:
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app.kubernetes.io/name: lockstep}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lockstep}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      # The preStop sleep, --graceful-termination-timeout, and time to exit.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables could be read as flags
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lockstep
          image: lockstep:cuda
          args:
            - --model-id=meta-llama/Llama-3.1-8B-Instruct
            - --num-replicas=2
            - --num-shard=2
            - --hostname=0.0.0.0
            - --port=8080
            - --graceful-termination-timeout=90
            - --json-output
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: lockstep, key: hf-token, optional: true}}
            - name: API_KEY
              valueFrom: {secretKeyRef: {name: lockstep, key: api-key}}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {nvidia.com/gpu: 4, memory: 32Gi}
          # The port opens only when the model can serve. An hour covers the first download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /health: the launcher restarts lost replicas itself, and /info answers meanwhile.
          livenessProbe:
            httpGet: {path: /info, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Lets the Service drop this pod before SIGTERM makes it refuse new requests.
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
      volumes:
        - {name: data, emptyDir: {}}  # use a PersistentVolumeClaim to keep weights and compiled kernels
        - {name: run, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}  # for NCCL
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app.kubernetes.io/name: lockstep}
  ports:
    - {name: http, port: 80, targetPort: http}
