# Puts the pods of single-node.yaml behind a Gateway named inference-gateway, which sends each OpenAI request to a pod
# chosen by load and cached prefix. Needs the CRDs of the Gateway API Inference Extension 1.5. See docs/deploying.md.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: lockstep
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    # The picker refuses a body that is not OpenAI's, such as that of /generate or /v1/messages.
    - matches:
        - path: {type: Exact, value: /v1/chat/completions}
        - path: {type: Exact, value: /v1/completions}
        - path: {type: Exact, value: /v1/responses}
        - path: {type: Exact, value: /v1/embeddings}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: lockstep}
      timeouts: {request: 0s}  # none: a gateway's default would cut long answers
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {kind: Service, name: lockstep, port: 80}
      timeouts: {request: 0s}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: lockstep
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: lockstep}
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: lockstep-picker
    port: {number: 9002}
    failureMode: FailOpen  # every pod gives the same answer, so losing the picker costs only speed
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: lockstep-picker
data:
  picker.yaml: |
    apiVersion: inference.networking.x-k8s.io/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      # It asks each pod 20 times a second, so it gets the load gauges without the histograms.
      - {type: metrics-data-source, parameters: {scheme: http, path: /metrics/load}}
      - {type: core-metrics-extractor}
      - {type: prefix-cache-scorer}
      - {type: queue-scorer}
      - {type: kv-cache-utilization-scorer}
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: prefix-cache-scorer, weight: 3}
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-picker
spec:
  replicas: 1  # it remembers which pod has seen which prefix
  selector:
    matchLabels: {app.kubernetes.io/name: lockstep-picker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lockstep-picker}
    spec:
      serviceAccountName: lockstep-picker
      terminationGracePeriodSeconds: 120  # answers pass through it, so as long as a server's
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: registry.k8s.io/gateway-api-inference-extension/epp:v1.5.0
          args:
            - --pool-name=lockstep
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/config/picker.yaml
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --metrics-endpoint-auth=false  # it would need a ClusterRole
            - --enable-pprof=false
            - --tracing=false
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: grpc, containerPort: 9002}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 8Gi}
          readinessProbe:
            grpc: {port: 9003, service: inference-extension}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 9003, service: inference-extension}
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - {name: config, configMap: {name: lockstep-picker}}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-picker
spec:
  selector: {app.kubernetes.io/name: lockstep-picker}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lockstep-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lockstep-picker
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [get, list, watch]}
  - apiGroups: [inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lockstep-picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lockstep-picker}
subjects:
  - {kind: ServiceAccount, name: lockstep-picker}
