apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  parallelism: 17 # One stands by.
  backoffLimit: 2147483647 # Every pod that ends for another reason is replaced.
  # A pod on an unreachable node ends only once the node is deleted, or has the taint
  # node.kubernetes.io/out-of-service. Until then the standby has its seat.
  podFailurePolicy:
    rules:
      - action: FailJob # Muster has given up.
        onExitCodes: { containerName: train, operator: In, values: [42] }
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300 # For the last upload.
      hostNetwork: true # Hosts then go by their nodes' names.
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: train
          image: my-trainer
          command: [muster, run]
          args:
            - --hosts=16
            - --rendezvous=gs://bucket/job-7
            - --address=$(POD_IP)
            - --restarts=100
            - --hang-timeout=600
            - --failure-status=42
            - train.py
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: MUSTER_JOB_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            # kubectl create secret generic train --from-literal=key="$(openssl rand -hex 32)"
            - name: MUSTER_SECRET
              valueFrom:
                secretKeyRef: { name: train, key: key }
          resources:
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - { name: ram, mountPath: /dev/shm }
      volumes:
        - name: ram # The node's own, so that local checkpoints outlive the pod.
          hostPath: { path: /dev/shm, type: Directory }
