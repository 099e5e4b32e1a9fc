# These need a secret named kvatlas, with the keys token and nats-token: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - nats.yaml
  - router.yaml
  - worker.yaml
images:
  - name: kvatlas
    newName: kvatlas # change this to where you pushed the image of deploy/Dockerfile
    newTag: 0.1.0
