# The resource that topology-aware schedulers share. Where another tool has installed it, use that
# definition: closeknit writes only the standard fields, and annotations.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: noderesourcetopologies.topology.node.k8s.io
  annotations:
    # The API server demands this annotation of every group under k8s.io.
    api-approved.kubernetes.io: "unapproved, a compatible definition that closeknit ships"
spec:
  group: topology.node.k8s.io
  scope: Cluster
  names:
    kind: NodeResourceTopology
    listKind: NodeResourceTopologyList
    plural: noderesourcetopologies
    singular: noderesourcetopology
    shortNames: [node-res-topo]
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The resources of the node of the same name, zone by zone.
          type: object
          required: [zones]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            topologyPolicies:
              description: The older way to name the Topology Manager's policy and scope.
              type: array
              items: {type: string}
            attributes:
              description: Facts about the whole node, such as topologyManagerPolicy.
              type: array
              items:
                type: object
                required: [name, value]
                properties:
                  name: {type: string}
                  value: {type: string}
            zones:
              type: array
              items:
                description: A part of the machine. A NUMA node has the type Node.
                type: object
                required: [name, type]
                properties:
                  name: {type: string}
                  type: {type: string}
                  parent: {type: string}
                  attributes:
                    type: array
                    items:
                      type: object
                      required: [name, value]
                      properties:
                        name: {type: string}
                        value: {type: string}
                  costs:
                    description: The distance to each zone, by its name.
                    type: array
                    items:
                      type: object
                      required: [name, value]
                      properties:
                        name: {type: string}
                        value: {type: integer, format: int64}
                  resources:
                    type: array
                    items:
                      type: object
                      required: [name, capacity, allocatable, available]
                      properties:
                        name: {type: string}
                        capacity:
                          description: All that the zone has.
                          x-kubernetes-int-or-string: true
                        allocatable:
                          description: The part that pods may have.
                          x-kubernetes-int-or-string: true
                        available:
                          description: The part of that which no pod holds.
                          x-kubernetes-int-or-string: true
