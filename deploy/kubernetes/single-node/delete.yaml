# The patch's target says what goes. The kind and the name here are ignored.
$patch: delete
apiVersion: v1
kind: Any
metadata:
  name: any
