# kubectl apply -f kubernetes.yml
#
# Up to four pods of eight GPUs train together, and continue while at least two remain. The first hosts
# the rendezvous: if it is lost, the others fail too, and all start again from the last checkpoint.
# Set the image to one that has samestep, and the claim to a volume that all pods can write (ReadWriteMany).
apiVersion: v1
kind: Service
metadata:
  name: samestep
spec:
  clusterIP: None # gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: samestep
---
apiVersion: batch/v1
kind: Job
metadata:
  name: samestep
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  podReplacementPolicy: Failed # a pod's successor starts only once it has saved and exited
  successPolicy: # Kubernetes 1.31 or later. A pod that starts after the run has ended would wait forever
    rules:
      - succeededIndexes: "0"
  podFailurePolicy:
    rules:
      - action: Ignore # a pre-emption does not count as a failure
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: samestep
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: IMAGE
          command: [bash, -c]
          args:
            # torchrun would give up on the first pod after 60 s, and that pod may still be queued or pulling its image.
            - >-
              until ((JOB_COMPLETION_INDEX == 0)) || (: > /dev/tcp/samestep-0.samestep/29400) 2> /dev/null;
              do sleep 1; done;
              exec torchrun --nnodes 2:4 --nproc-per-node 8 --max-restarts 10
              --rdzv-backend c10d --rdzv-id samestep --rdzv-endpoint samestep-0.samestep:29400
              --rdzv-conf "is_host=$((JOB_COMPLETION_INDEX == 0)),join_timeout=7200" --local-addr "$POD_IP"
              -m samestep train /shared/config.yaml
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE # without it, a pod cannot join a running job
              value: "1"
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT # how long torchrun lets the ranks save
              value: "280"
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: memory
              mountPath: /dev/shm
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: CLAIM
        - name: memory
          emptyDir:
            medium: Memory
