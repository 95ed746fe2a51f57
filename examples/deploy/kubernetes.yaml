# Two pods that run train.py. Put in your image, and a ReadWriteMany claim for the output_dir.
#
# Tested only so far: it parses, and jaxdist reads a job from its variables. It has run on no cluster.
apiVersion: v1
kind: Service
metadata:
  name: jaxdist
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20  # when one pod ends, all do, and each counts
  template:
    spec:
      subdomain: jaxdist
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # time to save after SIGTERM
      containers:
        - name: train
          image: your-image
          command: [python, train.py]
          env:
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: train-0.jaxdist}
            - {name: MASTER_PORT, value: "29500"}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
