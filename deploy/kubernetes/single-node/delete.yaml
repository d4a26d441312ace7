# The patch's target in kustomization.yaml says what is deleted. This kind and name are ignored.
$patch: delete
apiVersion: v1
kind: Any
metadata:
  name: any
