# Up to eight containers on each GPU, with millicores, memory and tiles booked card by card.
gpu:
  sharedDevNum: 8
  resourceManager: true
